PYTHON ?= python$(file < .python-version)
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: run test lint bench install

run: .venv/.installed  ## Learn to turn the valve on the twin
	$(BIN)/griplab train valve

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=.typing $(BIN)/lint-imports --no-cache

bench: .venv/.installed-bench  ## Time the updates beside Stable-Baselines3, SBX and plain PyTorch
	$(BIN)/python benchmarks/updates.py
	$(BIN)/python benchmarks/world_model.py
	$(BIN)/python benchmarks/seeds.py
	$(BIN)/python benchmarks/growth.py

install: .venv/.installed

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing griplab into .venv, which takes a few minutes and 8 GB the first time."
	$(INSTALL) .
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[dev]"
	@touch $@ .venv/.installed

.venv/.installed-bench: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[bench]"
	@touch $@ .venv/.installed
