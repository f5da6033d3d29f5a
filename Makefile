PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 4 --dist loadgroup
AIRFLOW := 3.3.1
# Airflow's own constraints file if it lies beside the checkout, or else our few pins.
CONSTRAINTS := $(firstword $(wildcard $(addsuffix /constraints/airflow-$(AIRFLOW).txt,../shared/upstream sandbox)))
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode

.PHONY: install sandbox sandbox-down demo lint check test test-all bench

install: .venv/.installed

# In two steps, because the constraints also pin libraries that only the tools need, and too low for them.
.venv/.installed: pyproject.toml requirements-dev.txt $(CONSTRAINTS)
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet uv; }
	$(INSTALL) -r requirements-dev.txt
	$(INSTALL) -c $(CONSTRAINTS) 'apache-airflow[cncf.kubernetes]==$(AIRFLOW)' asyncpg psycopg2-binary -e .
	touch $@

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
