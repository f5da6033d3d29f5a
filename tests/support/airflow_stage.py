"""Scenarios under the real Airflow: one task, its namespace, and a program that does as the test tells it.

A scenario spends most of its time waiting, so all tests of a module that take ``stage`` run side by side, in
threads, and each test reports the end of its own. Besides ``stage`` they may take only plain parameters.
"""

import inspect
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import pytest

from sandbox.airflow_api import PATIENCE, poll
from tests.support.airflow import EXAMPLES, query
from tests.support.jobs import IMAGE
from tests.support.servers import fresh_namespace, product_kubeconfig

BACKENDS = ["native", pytest.param("kubeflow", marks=pytest.mark.matrix)]
_AT_ONCE = 8

_PROGRAM = """
echo "$AIRFLOW_MPI_JOB_ID" >> /stage/starts
echo "the program began"
step=1
while :; do
    if [ -e /stage/$step ]; then . /stage/$step; step=$((step + 1)); else sleep 0.5; fi
done
"""
_DAG = """\
import datetime
from airflow.sdk import DAG, Asset
from airflow_mpi_provider import MPIJobOperator, MPIJobSensor

with DAG({dag_id!r}, default_args={defaults!r}):
    train = MPIJobOperator(**{parameters!r})
    {more}
"""


class Stage:
    def __init__(self, airflow, kube, folder, backend):
        self.airflow, self.kube, self.folder, self.backend = airflow, kube, folder, backend
        self.name = kube.namespace
        self.plural = "mpijobs" if backend == "kubeflow" else "jobs"
        self.kubeconfig = product_kubeconfig(kube, folder / "kubeconfig")
        self._shared = folder / "shared"
        self._shared.mkdir()
        self.ledger = self._shared / "starts"
        self._steps = 0
        self.runs = []

    def connect(self, conn_id=None, **extra):
        extra = extra or {"kube_config_path": str(self.kubeconfig)}
        self.airflow.api.add_connection(conn_id or self.name, extra | {"namespace": self.name})

    def parameters(self, **own):
        """Those of a task named ``train`` that runs the program."""
        usual = {
            "task_id": "train",
            "image": IMAGE,
            "command": _PROGRAM,
            "mounts": {"/stage": {"host_path": str(self._shared)}},
            "backend": self.backend,
        }
        return usual | own

    def deploy(self, template, suffix=".py", **fields):
        """Give Airflow a DAG of the stage's name. The template may use ``dag_id`` and ``defaults`` too."""
        defaults = {"kubernetes_conn_id": self.name, "retry_delay": timedelta(0)}
        draft = self.folder / "dag"
        draft.write_text(template.format(dag_id=self.name, defaults=defaults, **fields))
        shutil.move(draft, self.airflow.dags / f"{self.name}{suffix}")

    def submit(self, more="", connection=None, conf=None, **parameters):
        """Run a DAG with such a task, named ``train``, and return that. ``more`` is a line of the DAG."""
        self.connect(**connection or {})
        self.deploy(_DAG, parameters=self.parameters(**parameters), more=more)
        return self.trigger(self.name, conf).task("train")

    def begin(self, **parameters):
        """Like ``submit``, but returns once the program's output is in the task's log."""
        task = self.submit(**parameters)
        task.wait_for_log("the program began")
        if parameters.get("deferrable"):
            task.wait("deferred")
        return task

    def trigger(self, dag_id, conf=None, run_id=None):
        self.runs.append(self.airflow.api.trigger(dag_id, conf or {}, run_id))
        return self.runs[-1]

    def tell(self, line):
        """Have the program run this shell line next. A later job runs all the lines again."""
        self._steps += 1
        (self._shared / "next").write_text(f"{line}\n")
        (self._shared / "next").rename(self._shared / str(self._steps))

    def tell_job(self, job_id, line):
        """Like ``tell``, for one job alone."""
        self.tell(f'if [ "$AIRFLOW_MPI_JOB_ID" = {job_id} ]; then {line}; fi')

    def starts(self):
        """The job id of each start of the program."""
        return self.ledger.read_text().split() if self.ledger.exists() else []

    def jobs(self):
        """The root objects in the namespace that are not being deleted."""
        found = self.kube.list(self.plural, "airflow-mpi/kind")
        return [job for job in found if "deletionTimestamp" not in job["metadata"]]

    def job_ids(self):
        return {job["metadata"]["labels"]["airflow-mpi/job-id"] for job in self.jobs()}

    def running_job_ids(self):
        pods = self.kube.pods(phase="Running")
        return {pod["metadata"]["labels"]["airflow-mpi/job-id"] for pod in pods}

    def variables(self):
        """The descriptions of the Variables that this DAG's tasks have."""
        statement = "SELECT description FROM variable WHERE description LIKE %s"
        return [text for (text,) in query(self.airflow, statement, f"% {self.name}.%")]

    def job(self):
        (job,) = self.jobs()
        return job

    def live_pods(self):
        """The UIDs of the pods that hold resources."""
        pods = self.kube.pods()
        return {pod["metadata"]["uid"] for pod in pods if pod["status"]["phase"] in ("Pending", "Running")}

    def wait_until(self, condition, what):
        return poll(condition, f"{what} in {self.name}", PATIENCE)

    def wait_for_nothing_left(self):
        self.wait_until(lambda: not self.jobs() and not self.kube.pods(), "the job and its pods to go")

    def annotation(self, key):
        """The JSON under an annotation of the job, or None."""
        return json.loads(self.job()["metadata"]["annotations"].get(f"airflow-mpi/{key}", "null"))


@contextmanager
def _staged(airflow, cluster, folder, backend, hint):
    with fresh_namespace(cluster, hint.removeprefix("test_")) as kube:
        stage = Stage(airflow, kube, folder, backend)
        try:
            yield stage
        except Exception as error:
            for run in stage.runs:
                error.add_note(f"The log of {run.path} ends:\n{run.task('train').log()[-5000:]}")
            raise


@pytest.fixture(scope="session")
def examples(airflow):
    """Give Airflow the example DAGs that scenarios run."""
    shutil.copytree(EXAMPLES / "programs", airflow.dags / "programs", dirs_exist_ok=True)
    for name in (".airflowignore", "mpi_train.py", "checkpoint_train.py"):
        shutil.copy(EXAMPLES / name, airflow.dags)


@pytest.fixture(params=BACKENDS)
def new_stage(request, cluster, airflow, tmp_path_factory):
    """``new_stage()`` makes a stage for a test that disturbs Airflow itself, and so must run alone."""
    if request.param == "kubeflow":
        request.getfixturevalue("need_controller")("mpi")
    with ExitStack() as stack:
        yield lambda: stack.enter_context(
            _staged(airflow, cluster, tmp_path_factory.mktemp("stage"), request.param, request.node.name)
        )


@pytest.fixture(scope="module")
def _scenarios(request, cluster, airflow, examples, tmp_path_factory):
    items = [
        item
        for item in request.session.items
        if item.path == request.path and "stage" in getattr(item, "fixturenames", ())
    ]
    kubeflow = any(item.callspec.params["stage"] == "kubeflow" for item in items)
    backends = [
        "native",
        *(["kubeflow"] if kubeflow and "mpi" in request.getfixturevalue("controllers") else []),
    ]

    def play(item, folder):
        given = item.callspec.params
        with _staged(airflow, cluster, folder, given["stage"], item.name) as stage:
            arguments = {name: given[name] for name in inspect.signature(item.obj).parameters}
            item.obj(**arguments | {"stage": stage})

    pool = ThreadPoolExecutor(_AT_ONCE)
    yield {
        item: pool.submit(play, item, tmp_path_factory.mktemp("stage"))
        for item in items
        if item.callspec.params["stage"] in backends
    }
    pool.shutdown(cancel_futures=True)


@pytest.fixture(params=BACKENDS)
def stage(request, _scenarios):
    """In the test's body this is a ``Stage``; to pytest it is the future of that body."""
    if request.param == "kubeflow":
        request.getfixturevalue("need_controller")("mpi")
    return _scenarios[request.node]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "_scenarios" not in pyfuncitem.fixturenames:
        return None
    pyfuncitem.funcargs["stage"].result()
    return True
