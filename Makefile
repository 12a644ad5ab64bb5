PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: setup demo test test-slow test-cluster lint

setup: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/storyray demo

test: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow and not cluster"

test-slow: $(INSTALLED)
	$(BIN)/pytest -q -m slow

test-cluster: $(INSTALLED)
	$(BIN)/pytest -v -m cluster

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
