PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 4 --dist loadgroup
DEVELOPMENT_AIRFLOW := 3.3.1
AIRFLOWS := $(patsubst sandbox/constraints/airflow-%.txt,%,$(wildcard sandbox/constraints/*.txt))
OTHER_AIRFLOWS := $(filter-out $(DEVELOPMENT_AIRFLOW),$(AIRFLOWS))

# Airflow's own constraints file if it lies beside the checkout, or else our few pins.
constraints = $(firstword $(wildcard $(addsuffix /constraints/airflow-$1.txt,../shared/upstream sandbox)))

# Two steps, because the constraints also pin libraries that only the tools need, and too low for them.
define install_airflow
$(BIN)/uv pip install --quiet --python $(@D)/bin/python --compile-bytecode -r requirements-dev.txt
$(BIN)/uv pip install --quiet --python $(@D)/bin/python --compile-bytecode -c $(call constraints,$1) \
	'apache-airflow[cncf.kubernetes]==$1' 'apache-airflow-providers-amazon[s3fs]' asyncpg psycopg2-binary -e .
touch $@
endef

.PHONY: install sandbox sandbox-down demo lint check test test-all bench

install: .venv/.installed

.venv/.installed: pyproject.toml requirements-dev.txt $(call constraints,$(DEVELOPMENT_AIRFLOW))
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet uv; }
	$(call install_airflow,$(DEVELOPMENT_AIRFLOW))

# A development environment with another version of Airflow.
.PRECIOUS: .sandbox/venvs/%/.installed
.sandbox/venvs/%/.installed: .venv/.installed sandbox/constraints/airflow-%.txt
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(call install_airflow,$*)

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

# What needs no cluster and no running Airflow.
check: lint
	$(PYTEST) -m "not matrix" airflow_mpi_provider tests/unit tests/simulation tests/release

test: lint
	$(PYTEST) -m "not matrix"

test-all: lint
	$(PYTEST) --installed-airflow
	$(MAKE) --jobs=2 --keep-going --output-sync $(OTHER_AIRFLOWS:%=test-airflow-%)

# dag.test() runs in that version's development environment, and the real Airflow in a new installation.
test-airflow-%: .sandbox/venvs/%/.installed
	$(<D)/bin/pytest -n 2 --dist loadgroup -k "not kubeflow" --installed-airflow tests/airflow

bench: install
	$(BIN)/python -m benchmarks
