BIN := .venv/bin
PYTHON ?= $(or $(wildcard $(BIN)/python),python3)
INSTALLED := .venv/.installed

.PHONY: setup demo test test-slow test-cluster test-gpu lint

setup: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/storyray demo

test: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder -m "not slow and not cluster"

test-slow: $(INSTALLED)
	$(BIN)/pytest -q -m slow

test-cluster: $(INSTALLED)
	$(BIN)/pytest -v -m cluster

# A GPU host may have no network, so this installs nothing and uses PYTHON as it is.
test-gpu:
	$(PYTHON) -m tests.gpu $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
