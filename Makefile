PYTHON ?= python3
BIN := .venv/bin
FLOORS ?= .venv/floors
PACKAGING := pyproject.toml $(shell find src -name "*.c")
# Compiling all of PyTorch and the peers would take minutes, so Python keeps the bytecode of what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: example example-model test test-quick test-floors lint schema

example: .venv/.core
	$(BIN)/snakemake --cores 2

example-model: .venv/.models
	$(BIN)/snakemake --cores 2 --configfile config/with-model.yaml

test: .venv/.dev
	$(BIN)/pytest --numprocesses 3 # on two cores too: the Slurm tests mostly wait

QUICK := $(addprefix tests/,audio config format sources features/test_recipes.py pipeline/test_validation.py \
	test_layout.py test_promises.py test_store.py)

test-quick: .venv/.quick
	$(BIN)/pytest --numprocesses 2 --quick -m "not slow" -r fE $(QUICK)

# The models' tests under the oldest PyTorch and transformers that pyproject.toml allows. It installs 6 GB.
test-floors:
	$(PYTHON) -m venv $(FLOORS)
	$(FLOORS)/bin/python -m pip install --quiet '.[models,pitch]' pytest pytest-xdist hypothesis lhotse \
		$$(grep -oE '\b(torch|torchaudio|transformers)>=[0-9.]+' pyproject.toml | sed 's/>=/==/')
	PYTHONPATH=src $(FLOORS)/bin/python -m pytest $(PYTEST_ARGS) tests/features/test_hub.py \
		$(patsubst %,tests/extractors/test_%.py,ssl codec_and_text conformance model_jobs gpu_path)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

schema: .venv/.core
	$(BIN)/python -c 'import json, featshard.config as c; print(json.dumps(c.schema(), indent=1))' > config/config.schema.json

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: $(PACKAGING) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.models .venv/.quick .venv/.dev: .venv/.%: $(PACKAGING) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	touch $@ .venv/.core
