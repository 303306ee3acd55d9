PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint

setup: .venv/installed
	@scripts/install-redis

.venv/installed: pyproject.toml scripts/install-python
	scripts/install-python $(PYTHON)
	@touch $@

demo: setup
	$(BIN)/tunefleet run examples/orders/sweep.yaml

test: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
