# Every target sets up the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Each worker starts on one stretch of the tests, so that it reuses what JAX has traced.
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal
# LLVM's optimisations take half the tests' time.
UNOPTIMISED := JAX_DISABLE_MOST_OPTIMIZATIONS=1 XLA_FLAGS=--xla_cpu_use_fusion_emitters=false
CALLS ?= 100000
COLAB_PYTHON ?= python3.13

.PHONY: demo test quick soak colab lint docs bench gpu gpu-packages

demo: $(VENV)/.$(if $(MODEL),lm,base)
	$(BIN)/python -m penzai_jit.demo $(if $(MODEL),--model "$(MODEL)")

test: $(VENV)/.dev
	$(PYTEST) $(ARGS)

quick: $(VENV)/.dev
	$(UNOPTIMISED) HYPOTHESIS_PROFILE=brief \
		$(PYTEST) -m "not (slow or torch or notebook or hub)" --sample=costly $(ARGS)

soak: $(VENV)/.dev
	$(UNOPTIMISED) PLAIN_JAX=1 SOAK_CALLS=$(CALLS) \
		$(PYTEST) tests/trace -k soak $(ARGS)

# A bare environment, in which the notebooks' own first cell installs the package.
colab:
	$(COLAB_PYTHON) -m venv --clear $(VENV)-colab
	$(VENV)-colab/bin/pip install -q -r requirements-colab.txt $(COLAB_EXTRA)
	$(VENV)-colab/bin/jupyter execute notebooks/1_wrap_inspect_edit.ipynb
	$(VENV)-colab/bin/python -m pytest -q -rs tests/test_notebooks.py -k notebook_runs

docs: $(VENV)/.dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

# Pure Python, so the folder can be copied to a machine that has no network.
gpu-packages:
	$(PYTHON) -m pip install -q --upgrade --no-deps --no-compile --target .gpu-packages \
		array-api-compat lazy-loader ordered-set penzai treescope

# In an environment of your own, with your GPU's JAX. It downloads nothing.
gpu:
	PYTHONPATH=$(CURDIR):$(CURDIR)/.gpu-packages $(PYTHON) -m benchmarks.gpu_run $(ARGS)

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.lm: $(VENV)/.base
	$(BIN)/pip install -q -e ".[lm]"
	touch $@

$(VENV)/.dev: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "pip>=25.1"
	$(BIN)/pip install -q -r requirements-dev.txt --group dev
	touch $(VENV)/.base $(VENV)/.lm $@
