PYTHON ?= python3
BIN := .venv/bin

COMPOSE = docker compose -f deploy/compose.yaml $(shell nvidia-smi -L >/dev/null 2>&1 && echo -f deploy/compose.gpu.yaml)

.PHONY: setup demo test lint up down

setup: .venv/installed
	@scripts/install-program redis-server redis-server redis-server

.venv/installed: pyproject.toml scripts/install-python
	scripts/install-python $(PYTHON)
	@touch $@

demo: setup
	$(BIN)/tunefleet run examples/orders/sweep.yaml

test: setup
	@scripts/install-program docker-compose 'docker-compose>=2.24,<5'
	@scripts/install-program weed seaweedfs
	@scripts/install-program chromium "" chromium
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

up:
	$(COMPOSE) up --build --detach --wait
	@$(COMPOSE) logs worker | grep -E 'Started|No GPU'
	@echo "The dashboard is at http://$$($(COMPOSE) port controller 8642). For its token, run in deploy/:"
	@echo "  docker compose exec controller cat /data/home/token"

down:
	$(COMPOSE) down
