PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet -c constraints.txt

.PHONY: quickstart test lint

quickstart: .venv/.core
	$(BIN)/mempi-train

test: lint
	$(BIN)/pytest

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.core: pyproject.toml constraints.txt
	@echo "Installing mempi into .venv; this takes a few minutes."
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) -e .
	touch $@

.venv/.dev: .venv/.core
	@echo "Installing the extras; ALFWorld compiles a planner, which takes a few minutes."
	$(INSTALL) -e '.[dev,alfworld,textworld,embedding]'
	touch $@
