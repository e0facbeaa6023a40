site_name: penzai_jit
docs_dir: docs
use_directory_urls: false  # The site then opens from disk.
strict: true
hooks: [docs/notebook_pages.py]
exclude_docs: |
  /notebook_pages.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Home: index.md
  - Start:
      - tutorial.md
      - guide.md
      - moving.md
  - Notebooks:
      - notebooks/1_wrap_inspect_edit.md
      - notebooks/2_induction_heads.md
      - notebooks/3_effect_handlers.md
      - notebooks/4_backends_and_torch.md
      - notebooks/5_indirect_objects.md
      - notebooks/6_edit_while_training.md
      - notebooks/7_steer_a_chat_model.md
      - notebooks/8_translate_and_patch.md
      - notebooks/9_sparse_features.md
  - Language models:
      - language.md
      - checkpoints.md
      - activations.md
      - features.md
  - Any model:
      - training.md
      - linen.md
      - effects.md
  - PyTorch and NumPy:
      - backends.md
      - foreign.md
      - translating.md
  - Reference:
      - api.md
      - semantics.md
      - primitives.md
      - troubleshooting.md
      - limits.md
      - benchmarks.md
  - Development:
      - architecture.md
      - contributing.md

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_labels: false
            separate_signature: true
            members_order: source
            filters: ["!^_"]
            docstring_options: {warn_missing_types: false}
