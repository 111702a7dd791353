PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The libraries of the recipes hold back others, so they get an environment of their own.
RECIPES := $(VENV)-recipes
OFFLINE := not (pretrained or recipes or trackers or cuda)

.PHONY: demo docs types test test-cpu test-long test-device test-pretrained test-recipes test-cuda bench scoreboard

$(VENV)/installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

$(VENV)/installed-pretrained: $(VENV)/installed
	$(BIN)/pip install --quiet --editable ".[dev,pretrained]"
	touch $@

$(RECIPES)/installed: setup.cfg
	$(PYTHON) -m venv $(RECIPES)
	$(RECIPES)/bin/pip install --quiet --editable ".[dev,recipes,trackers]"
	touch $@

demo: $(VENV)/installed
	$(BIN)/python example_projects/vqvae/demo.py

docs: $(VENV)/installed
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/site

types: $(VENV)/installed
	$(BIN)/mypy

# The tests start some twenty processes, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

test: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(MAKE) --no-print-directory --jobs 2 test-cpu types docs test-device

test-cpu: $(VENV)/installed
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m "not long and $(OFFLINE)"

test-long: $(VENV)/installed
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m "long and $(OFFLINE)"

test-device: $(VENV)/installed
	$(BIN)/pytest tests/device

test-pretrained: $(VENV)/installed-pretrained
	$(BIN)/pytest -m pretrained

test-recipes: $(RECIPES)/installed
	$(RECIPES)/bin/pytest -m "recipes or trackers" tests/recipes

test-cuda: $(VENV)/installed
	$(BIN)/pytest -m cuda

bench: $(VENV)/installed-pretrained
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.growth

scoreboard: $(VENV)/installed
	$(BIN)/python -m benchmarks.scoreboard
