PROFILE ?= quick
VENV ?= .venv
# The first of these that is Python 3.11 or later. `make PYTHON=...` names another.
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)

RUN = PATH="$(abspath $(VENV))/bin:$$PATH"
INSTALLED = $(VENV)/.installed
TINY_MODELS = outputs/tiny-models/.built
# Many tests ask for exact repeats, which only a CPU gives. `make gpu-check` tests a real GPU.
ON_CPU = $(RUN) OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES=
# The stored notebook outputs come from an empty cache, and a warning names no process.
AS_STORED = $(ON_CPU) IPYKERNEL_CELL_NAME=cell MORL_CACHE_DIR="$(CURDIR)/outputs/tiny/cache"

.PHONY: study lab bench gpu-check test test-code test-notebooks test-all lint tiny-models notebooks

study: $(INSTALLED)
	$(RUN) morl study params/$(PROFILE).yaml

lab: $(INSTALLED)
	$(RUN) jupyter lab --LabApp.default_url=/lab/tree/notebooks

# BENCH=--help lists the options.
bench: $(INSTALLED)
	$(RUN) python benchmarks/step.py $(BENCH)

gpu-check: $(TINY_MODELS)
	$(RUN) python benchmarks/gpu_check.py

# Lint and the notebooks can each use only one core, so they run beside the other tests.
test: $(INSTALLED)
	$(MAKE) --jobs 2 lint test-code test-notebooks

test-code: $(TINY_MODELS)
	$(ON_CPU) pytest -n 2 --dist loadfile -m "not full" --ignore tests/notebooks

test-notebooks: $(TINY_MODELS)
	rm -rf outputs/tiny
	$(AS_STORED) pytest --nbval --nbval-current-env tests/notebooks

# Adds the slow tests: large models, the real corpora, Dask, the browser, the wheel and llama-server.
test-all: test
	$(ON_CPU) pytest -m full --ignore tests/notebooks

lint: $(INSTALLED)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

tiny-models: $(TINY_MODELS)

# After editing a notebook: pair it again, and store the outputs that nbval compares.
notebooks: $(TINY_MODELS)
	$(RUN) jupytext --sync notebooks/*.py
	rm -rf outputs/tiny
	$(AS_STORED) python tests/store_notebooks.py

$(TINY_MODELS): params/tiny_models.py $(wildcard morl_lib/study/sample/*.tsv) $(INSTALLED)
	$(RUN) python params/tiny_models.py
	touch $@

$(INSTALLED): pyproject.toml constraints.txt
	@test -n "$(PYTHON)" || { echo "Python 3.11 or later is needed: make PYTHON=/path/to/it"; exit 1; }
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[lab,dev]"
	touch $@
