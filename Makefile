# Every target sets up the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4

.PHONY: demo test quick lint docs bench

demo: $(VENV)/.$(if $(MODEL),dev,base)
	$(BIN)/python -m penzai_jit.demo $(if $(MODEL),--model "$(MODEL)")

test: $(VENV)/.dev
	$(PYTEST) $(ARGS)

# Without LLVM's optimisations, which take half the tests' time.
quick: $(VENV)/.dev
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 XLA_FLAGS=--xla_cpu_use_fusion_emitters=false \
		HYPOTHESIS_PROFILE=brief $(PYTEST) -m "not (slow or torch or notebook)" $(ARGS)

docs: $(VENV)/.dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.dev: $(VENV)/.base requirements-dev.txt
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@
