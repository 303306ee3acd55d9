PYTHON ?= python3
BIN := .venv/bin

# A build of torch, as in `make setup TORCH_BACKEND=cu126`. The choice holds until another is named.
-include .venv/torch.mk
TORCH_BACKEND ?= $(INSTALLED_TORCH_BACKEND)
TORCH_VERSION ?= $(INSTALLED_TORCH_VERSION)
ifneq ($(TORCH_BACKEND)/$(TORCH_VERSION),$(INSTALLED_TORCH_BACKEND)/$(INSTALLED_TORCH_VERSION))
.PHONY: .venv/installed
endif

COMPOSE = docker compose -f deploy/compose.yaml

.PHONY: setup demo test-programs test test-all test-image test-docker test-install test-ollama test-slurm lint up down

setup: .venv/installed
	@scripts/install-program redis-server redis-server redis-server

.venv/installed: pyproject.toml scripts/install-python
	scripts/install-python $(PYTHON) "$(TORCH_BACKEND)" "$(TORCH_VERSION)"
	@touch $@

demo: setup
	$(BIN)/tunefleet run examples/orders/sweep.yaml

# Compose 5 builds only through the buildx plugin, and does not accept conda-forge's.
test-programs: setup
	@scripts/install-program docker-compose 'docker-compose>=2.24,<5'
	@scripts/install-program weed seaweedfs
	@scripts/install-program chromium "" chromium

# The tests start hundreds of processes, and a Python that may write no bytecode would compile tunefleet in each.
test: test-programs
	@$(BIN)/python -m compileall -q client common controller dashboard gpuworker
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --durations 20

test-all:
	ALL_CASES=1 $(MAKE) test

# Fills the engine's build cache, so that the two processes of test-docker do not each build the image.
test-image: test-programs
	@scripts/install-program debootstrap "" debootstrap
	PYTHONPATH=tests $(BIN)/python -m support.image

test-docker: test-image
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m docker tests/docker

test-install: setup
	$(BIN)/pytest -m install -rP tests/project

test-ollama: setup
	@scripts/install-program ollama 'ollama=*=cpu*'
	$(BIN)/pytest -m ollama

test-slurm: setup
	$(BIN)/pytest -m slurm

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@scripts/install-program biome 'biome=2.4'
	scripts/lint-pages

up:
	gpus=$$(scripts/compose-gpu-option) && $(COMPOSE) $$gpus up --build --detach --wait
	@$(COMPOSE) logs worker | grep -E 'Started|No GPU'
	@echo "The dashboard is at http://$$($(COMPOSE) port controller 8642). For its token, run in deploy/:"
	@echo "  docker compose exec controller cat /data/home/token"

down:
	$(COMPOSE) down
