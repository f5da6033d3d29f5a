"""The folder and the settings of a throwaway Airflow: on loopback, and easy on the processor."""

import json
import os
import secrets
import sqlite3
import sys
from collections.abc import Mapping
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from cryptography.fernet import Fernet

from sandbox.layout import CACHE, LOOPBACK
from sandbox.system import fill_once, free_ports, run

PROGRAM = Path(sys.executable).with_name("airflow")

_FRUGAL = {
    "core.load_examples": False,
    "core.dags_are_paused_at_creation": False,
    "core.parallelism": 12,
    "core.max_active_runs_per_dag": 1000,
    "core.max_active_tasks_per_dag": 1000,
    "dag_processor.parsing_processes": 1,
    "dag_processor.min_file_process_interval": 3600,
    "dag_processor.print_stats_interval": 0,
    # Only lists the folder, so that a new or changed file is still noticed soon.
    "dag_processor.refresh_interval": 5,
    # A changed file is parsed only once, so what that finds must be stored.
    "core.min_serialized_dag_update_interval": 0,
    "logging.colored_console_log": False,
    "logging.uvicorn_logging_level": "WARNING",
    "api.workers": 1,
}
# On a busy machine the defaults take slowness for failure.
_PATIENT = {
    "core.dagbag_import_timeout": 300,
    "core.task_success_overtime": 120,
    "dag_processor.dag_file_processor_timeout": 360,
    "workers.execution_api_timeout": 60,
}


def prepare(folder: Path, port: int, users: Mapping[str, str]) -> dict[str, object]:
    """Lay out an Airflow home, and return its settings as ``section.key``.

    ``users`` maps each role, which is also the user's name, to a password.
    """
    (folder / "config").mkdir(parents=True, exist_ok=True)
    # The API server asks the host that a task names for its log.
    (folder / "config/loopback.py").write_text(f"def hostname():\n    return {LOOPBACK!r}\n")
    passwords = folder / "passwords.json"
    passwords.touch(mode=0o600)
    passwords.write_text(json.dumps(dict(users)))
    worker_logs, trigger_logs = free_ports(2)
    return {
        **_FRUGAL,
        **_PATIENT,
        "api.host": LOOPBACK,
        "api.port": port,
        "api.base_url": f"http://{LOOPBACK}:{port}",
        "api.secret_key": secrets.token_hex(32),
        "api_auth.jwt_secret": secrets.token_hex(64),
        "core.execution_api_server_url": f"http://{LOOPBACK}:{port}/execution/",
        "core.fernet_key": Fernet.generate_key().decode(),
        "core.hostname_callable": "loopback.hostname",
        "core.simple_auth_manager_users": ",".join(f"{role}:{role}" for role in users),
        "core.simple_auth_manager_passwords_file": passwords,
        "logging.worker_log_server_port": worker_logs,
        "logging.trigger_log_server_port": trigger_logs,
    }


def environment(folder: Path, settings: Mapping[str, object], program: Path = PROGRAM) -> dict[str, str]:
    """Return this process's variables, with the developer's own Airflow and cluster replaced."""
    # Without bytecode, each process of a new installation would compile Airflow again.
    ours = ("AIRFLOW", "_AIRFLOW", "KUBERNETES_SERVICE_", "PYTEST_", "PYTHONDONTWRITEBYTECODE")
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(ours)},
        "AIRFLOW_HOME": str(folder),
        "KUBECONFIG": str(folder / "no-kubeconfig"),
        "PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}",
        "NO_PROXY": LOOPBACK,
        "no_proxy": LOOPBACK,
        **{f"AIRFLOW__{key.replace('.', '__').upper()}": str(value) for key, value in settings.items()},
    }


def copy_database(target: Path) -> str:
    """Put an empty, migrated SQLite database at ``target`` and return its URL. Migrating happens once."""
    template = CACHE / f"airflow-{version('apache-airflow-core')}"

    def migrate(folder: Path) -> None:
        run(PROGRAM, "db", "migrate", env=environment(folder, _FRUGAL))

    fill_once(template, "migrated", migrate)
    with closing(sqlite3.connect(template / "airflow.db")) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)
    # Several processes write, and SQLite's own patience with a lock is five seconds.
    return f"sqlite:///{target}?timeout=60"
