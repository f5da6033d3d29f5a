"""Fixtures that run jobs through Airflow: ``dag.test()`` in this process, or one real deployment."""

import json
import logging
import os
import secrets
import signal
import sqlite3
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import psycopg2
import pytest
import structlog
from cryptography.fernet import Fernet

from sandbox.airflow import Airflow
from sandbox.airflow_home import PROGRAM, copy_database
from sandbox.layout import CHECKOUT
from tests.support.installations import Installation
from tests.support.postgres import postgres

EXAMPLES = CHECKOUT / "dags"
AIRFLOW = tuple(map(int, version("apache-airflow").split(".")[:2]))
needs_3_4 = pytest.mark.skipif(AIRFLOW < (3, 4), reason="Task loops and YAML DAGs need Airflow 3.4.")

if AIRFLOW >= (3, 4):  # It keeps earlier tries in the same table, and XComs by try.
    _TASK_INSTANCES = "(SELECT *, region_index AS map_index FROM task_instance WHERE working_set)"
    _XCOMS = f"xcom_v2 JOIN {_TASK_INSTANCES} AS ti ON ti.id = task_instance_id"
else:
    _TASK_INSTANCES = "task_instance"
    _XCOMS = "xcom"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Starting Airflow is dear, so one xdist worker runs all the tests that need it."""
    for item in items:
        if "airflow" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("airflow"))


def pytest_addoption(parser):
    parser.addoption(
        "--installed-airflow",
        action="store_true",
        help="as the real Airflow, use a new installation of this environment's version, with our wheel",
    )


@pytest.fixture(scope="session")
def airflow(request, tmp_path_factory):
    """A running Airflow with an empty DAG folder. A test that stops a component starts it again."""
    program = PROGRAM
    if request.config.getoption("installed_airflow"):
        installation = Installation(tmp_path_factory.mktemp("venv"), version("apache-airflow"))
        program = installation.add(request.getfixturevalue("distributions")["wheel"]).airflow
    with running_airflow(tmp_path_factory.mktemp("airflow"), program=program) as running:
        yield running


@contextmanager
def running_airflow(folder, **options):
    # By default a task that died with its scheduler is noticed after five minutes.
    settings = {
        "scheduler.task_instance_heartbeat_timeout": 75,
        "scheduler.orphaned_tasks_check_interval": 75,
        "mpi.min_deferral": 15,
    }
    if AIRFLOW >= (3, 4):
        importer = "airflow.sdk.importers.yaml_importer.YamlDagImporter"
        settings["dag_processor.dag_importer_configs"] = json.dumps([{"classpath": importer}])
    with (
        postgres(folder / "postgres") as url,
        Airflow(folder, settings=settings, database_url=url, **options) as running,
    ):
        yield running


def query(airflow, statement, *values):
    """The rows that the real Airflow's database answers with."""
    url = airflow.environment["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"].replace("+psycopg2", "")
    with closing(psycopg2.connect(url)) as connection, connection.cursor() as cursor:
        cursor.execute(statement, values)
        return cursor.fetchall()


def trigger_arguments(airflow):
    """The stored arguments of all triggers, as text. Airflow 3.4 encrypts them."""
    fernet = Fernet(airflow.environment["AIRFLOW__CORE__FERNET_KEY"])
    stored = (kwargs for (kwargs,) in query(airflow, "SELECT kwargs FROM trigger"))
    return "\n".join(each if each.startswith("{") else fernet.decrypt(each).decode() for each in stored)


@dataclass
class Tested:
    """What ``dag.test()`` left behind. A mapped task is named ``train[0]``."""

    __test__ = False

    state: str = ""
    states: dict = field(default_factory=dict)
    tries: dict = field(default_factory=dict)
    xcoms: dict = field(default_factory=dict)
    """Task → key → value."""
    errors: dict = field(default_factory=dict)
    """Task → the exception of its last failed try."""
    log: str = ""
    run_id: str = ""

    def xcom(self, task, key="return_value"):
        return self.xcoms.get(task, {}).get(key)

    @property
    def value(self):
        """What the only task returned."""
        (task,) = self.states
        return self.xcom(task)

    @property
    def error(self):
        """The exception of the only task that failed."""
        (error,) = self.errors.values()
        return error

    def __repr__(self):
        return f"<{self.state}: {self.states} {self.errors}>"


@pytest.fixture(scope="session")
def airflow_database():
    """The database of the Airflow in this process, migrated."""
    path = Path(os.environ["AIRFLOW_HOME"]) / "airflow.db"
    copy_database(path)
    return path


@pytest.fixture
def bare_dag_test(airflow_database, request):
    """``dag_test`` with no cluster, for the local back end and for what must fail before any request."""
    # Each task leaves its own handler behind, with which pytest could no longer be stopped.
    request.addfinalizer(partial(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM)))

    def run(subject, conf=None, logical_date=None, **dag_options):
        dag = _as_dag(subject, dag_options)
        _register(dag)
        tested = Tested()
        date = {"logical_date": logical_date} if logical_date else {}
        with _recorded_log() as lines, _recorded_errors(tested.errors):
            tested.run_id = dag.test(run_conf=conf, **date).run_id
        tested.log = "".join(f"{line}\n" for line in lines)
        _read_run(airflow_database, dag.dag_id, tested)
        return tested

    return run


@pytest.fixture
def dag_test(bare_dag_test, route, namespace, monkeypatch):
    """``dag_test(subject, conf, logical_date, **dag_options)`` runs ``dag.test()``, and returns a ``Tested``.

    The subject is a DAG, the path of a DAG file, an operator or a list of them, or a function that makes
    tasks. ``kubernetes_default`` points at the test's namespace.
    """
    extra = {"kube_config_path": str(route), "namespace": namespace}
    connection = json.dumps({"conn_type": "kubernetes", "extra": extra})
    monkeypatch.setenv("AIRFLOW_CONN_KUBERNETES_DEFAULT", connection)
    return bare_dag_test


def dagbag():
    """The module that has Airflow's ``DagBag``."""
    return import_module("airflow.dag_processing.dagbag" if AIRFLOW >= (3, 2) else "airflow.models.dagbag")


def load_dag(path):
    """The only DAG of a file, loaded as Airflow loads it."""
    bag = dagbag().DagBag(path, safe_mode=False)
    assert not bag.import_errors
    (dag,) = bag.dags.values()
    return dag


def _as_dag(subject, options):
    from airflow.sdk import DAG, BaseOperator

    if isinstance(subject, DAG):
        return subject
    if isinstance(subject, Path):
        return load_dag(subject)
    with DAG(f"test_{secrets.token_hex(4)}", **options) as dag:
        if isinstance(subject, BaseOperator | list):
            dag.add_tasks(subject if isinstance(subject, list) else [subject])
        else:
            subject()
    return dag


def _register(dag):
    """``dag.test()`` runs only what the database knows."""
    from airflow.dag_processing.bundles.manager import DagBundlesManager

    DagBundlesManager().sync_bundles_to_db()
    dag.relative_fileloc = Path(dag.fileloc).name
    bag = dagbag().DagBag(collect_dags=False)
    bag.dags[dag.dag_id] = dag
    sync = dagbag().sync_bag_to_db if AIRFLOW >= (3, 1) else type(bag).sync_to_db
    sync(bag, "dags-folder", None)


@contextmanager
def _recorded_log():
    """Airflow writes through both structlog and ``logging``, to whichever stream it saw first."""
    lines = []

    def record(logger, method, event):
        lines.append(str(event.get("event")))
        return event

    handler = logging.Handler()
    handler.emit = lambda entry: lines.append(entry.getMessage())
    processors = structlog.get_config()["processors"]
    processors.insert(-1, record)
    logging.root.addHandler(handler)
    try:
        yield lines
    finally:
        logging.root.removeHandler(handler)
        processors.remove(record)


@contextmanager
def _recorded_errors(errors):
    from pluggy import HookimplMarker

    class Listener:
        @HookimplMarker("airflow")
        def on_task_instance_failed(self, previous_state, task_instance, error):
            errors[_name(task_instance.task_id, task_instance.map_index)] = error

    listeners = import_module("airflow.sdk.listener" if AIRFLOW >= (3, 2) else "airflow.listeners.listener")
    manager, listener = listeners.get_listener_manager(), Listener()
    manager.add_listener(listener)
    try:
        yield
    finally:
        manager.pm.unregister(listener)


def _read_run(database, dag_id, tested):
    with closing(sqlite3.connect(database)) as connection:

        def rows(columns, table):
            query = f"SELECT {columns} FROM {table} WHERE dag_id = ? AND run_id = ?"
            return connection.execute(query, (dag_id, tested.run_id)).fetchall()

        ((tested.state,),) = rows("state", "dag_run")
        for task, index, state, tries in rows("task_id, map_index, state, try_number", _TASK_INSTANCES):
            tested.states[_name(task, index)], tested.tries[_name(task, index)] = state, tries
        for task, index, key, value in rows("task_id, map_index, key, CAST(value AS TEXT)", _XCOMS):
            tested.xcoms.setdefault(_name(task, index), {})[key] = value and json.loads(value)


def _name(task_id, map_index):
    return task_id if map_index in (-1, None) else f"{task_id}[{map_index}]"
