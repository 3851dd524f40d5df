PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: setup run test lint format clean

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

run: $(READY)
	$(BIN)/ckptserver --spool spool $(ARGS)

test: $(READY)
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --quiet --numprocesses 3 $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

clean:
	rm -rf .venv build dist .hypothesis .mypy_cache .pytest_cache .ruff_cache

# Each slower suite keeps its targets beside its own files.
include $(wildcard */targets.mk tests/system/*/targets.mk)
