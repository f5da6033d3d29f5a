"""The fixtures live in tests/support, one module for each rung of the ladder."""

pytest_plugins = [
    "tests.support.session",
    "tests.support.servers",
    "tests.support.jobs",
    "tests.support.gate",
    "tests.support.scarcity",
    "tests.support.runs",
    "tests.support.release",
    "tests.support.loopback",
    "tests.support.installations",
    "tests.support.airflow",
    "tests.support.airflow_stage",
]
