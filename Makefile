PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 4 --dist loadgroup

.PHONY: install sandbox sandbox-down demo lint test test-all bench lock

install: .venv/.installed

.venv/.installed: pyproject.toml requirements-dev.txt
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet uv; }
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -r requirements-dev.txt -e .
	touch $@

lock:
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--all-extras --group dev pyproject.toml -o requirements-dev.txt

sandbox: install
	$(BIN)/python -m sandbox up

sandbox-down: install
	$(BIN)/python -m sandbox down

demo: install
	$(BIN)/python -m sandbox.demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test: lint
	$(PYTEST) -m "not matrix"

test-all: lint
	$(PYTEST)

bench: install
	$(BIN)/python -m benchmarks
