site_name: penzai_jit
docs_dir: docs
use_directory_urls: false  # The site then opens from disk.
strict: true
validation:
  omitted_files: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy]

nav:
  - Home: index.md
  - guide.md
  - language.md
  - checkpoints.md
  - activations.md
  - training.md
  - moving.md
  - troubleshooting.md
  - semantics.md
  - effects.md
  - backends.md
  - primitives.md
  - foreign.md
  - translating.md
  - api.md
  - limits.md
  - benchmarks.md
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
