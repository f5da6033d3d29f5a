"""A real Airflow that reaches one namespace of the sandbox through a proxy, and the ways to break them."""

import os
import secrets
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import sandbox
from benchmarks.chaos.plan import Fault, Job
from sandbox.airflow import Airflow
from sandbox.airflow_api import Task, poll
from sandbox.layout import CHECKOUT
from sandbox.node import FURTHER
from sandbox.proxy import Proxy
from tests.support import rbac
from tests.support.kube import Kube, KubeError
from tests.support.postgres import postgres
from tests.support.servers import Nodes, fresh_namespace

_SETTINGS = {
    # By default, a task that died with its scheduler is noticed after five minutes.
    "scheduler.task_instance_heartbeat_timeout": 90,
    "scheduler.scheduler_idle_sleep_time": 2,
    "workers.min_heartbeat_interval": 15,
}
# Workers are forked from the scheduler, so each is spared these imports.
_LOCAL_SETTINGS = "import aiohttp, kubernetes.client, kubernetes.config\n\n__all__ = []\n"
_RECONNECT_SECONDS = 15.0
"""After an outage, this is the longest pause between a task's tries to reach the cluster."""
_COMPONENT_START_SECONDS = 60.0
"""The time that a new scheduler or triggerer gets to take up its predecessor's tasks."""


class Deployment:
    def __init__(self, folder: Path, kube: Kube, proxy: Proxy, database_url: str, jobs_at_once: int) -> None:
        self.folder = folder
        self.kube = kube
        self._proxy = proxy
        self._unable_to_read_until = 0.0
        self.closing = threading.Event()
        self.nodes = Nodes(kube, tuple(node.name for node in FURTHER[:2]))
        self.further_nodes = threading.Lock()
        """For the job that is to lose one of them, so that no other job has a fault that it did not plan."""
        self._token_file = folder / "token"
        self._turns = {name: threading.Lock() for name in ("token", "scheduler", "triggerer")}
        self._expire_token()
        kubeconfig = proxy.write_kubeconfig(folder / "kubeconfig", {"tokenFile": str(self._token_file)})
        connection = {"kube_config_path": str(kubeconfig), "namespace": kube.namespace}
        self.airflow = Airflow(
            folder / "airflow",
            connections={"kubernetes_default": connection},
            settings=_SETTINGS | {"core.parallelism": jobs_at_once},
            database_url=database_url,
            # The installed package may be that of another work tree.
            variables={"PYTHONPATH": _python_path()},
        )
        (self.airflow.folder / "config/airflow_local_settings.py").write_text(_LOCAL_SETTINGS)
        shutil.copy(Path(__file__).with_name("dag.py"), self.airflow.dags / "chaos.py")

    def break_service(self, fault: Fault, outage_seconds: float) -> None:
        """Break something that all jobs depend on."""
        match fault:
            case Fault.CUT_API:
                self._proxy.outage(outage_seconds)
                self._note_unable_to_read(outage_seconds + _RECONNECT_SECONDS)
            case Fault.LOSE_REPLIES:
                for method in ("POST", "PATCH", "DELETE"):
                    self._proxy.lose_reply(method=method, times=2)
            case Fault.EXPIRE_TOKEN:
                self._expire_token()
            case Fault.KILL_SCHEDULER:
                with self._turns["scheduler"]:
                    self.airflow.kill("scheduler")
                    self._start_again("scheduler")
            case _:
                raise ValueError(f"This is no fault of a service: {fault}")

    @contextmanager
    def triggerer_down(self, fault: Fault) -> Iterator[None]:
        """Kill or stop the triggerer, and start another after the block."""
        with self._turns["triggerer"]:
            if fault is Fault.STOP_TRIGGERER:
                self.airflow.stop("triggerer")
            else:
                self.airflow.kill("triggerer")
            yield
            self._start_again("triggerer")

    def can_read(self) -> bool:
        """Whether no job's fault keeps Airflow from reading pods now."""
        return not self._turns["triggerer"].locked() and time.monotonic() > self._unable_to_read_until

    def signal_worker(self, fault: Fault, task: Task) -> bool:
        with self._turns["scheduler"]:
            number = signal.SIGKILL if fault is Fault.KILL_WORKER else signal.SIGTERM
            return self.airflow.signal_task(task, number)

    def cut_node(self, job: Job, fault: Fault) -> str | None:
        """Take the node of one of the job's pods off the network, and return that pod's name."""
        pods = self.kube.list("pods", _selector(job, fault), "spec.nodeName!=")
        if not pods:
            return None
        self.nodes.cut(pods[-1]["spec"]["nodeName"])
        return str(pods[-1]["metadata"]["name"])

    def evict(self, job: Job, fault: Fault) -> str | None:
        """Evict one of the job's pods, and return its name if there was one."""
        names = self.kube.names("pods", _selector(job, fault))
        if not names:
            return None
        try:
            self.kube.evict(names[-1])
        except KubeError as error:
            if error.status == 404:
                return None
            raise
        return str(names[-1])

    def _start_again(self, component: str) -> None:
        self.airflow.start(component)
        self._note_unable_to_read(_COMPONENT_START_SECONDS)

    def _note_unable_to_read(self, seconds: float) -> None:
        self._unable_to_read_until = max(self._unable_to_read_until, time.monotonic() + seconds)

    def _expire_token(self) -> None:
        with self._turns["token"]:
            token = secrets.token_hex(16)
            draft = self._token_file.with_suffix(".new")
            draft.write_text(token)
            draft.replace(self._token_file)
            self._proxy.accept_tokens(token)
            self._proxy.cut_streams()


def _selector(job: Job, fault: Fault) -> str:
    return f"chaos={job.name},airflow-mpi/role={job.role_hit_by(fault)}"


def _python_path() -> str:
    folders = (str(CHECKOUT), os.environ.get("PYTHONPATH"))
    return os.pathsep.join(folder for folder in folders if folder)


@contextmanager
def open_deployment(folder: Path, jobs_at_once: int) -> Iterator[Deployment]:
    with closing(Kube(sandbox.KUBECONFIG)) as admin, fresh_namespace(admin, "chaos") as kube:
        upstream = kube.write_kubeconfig(folder / "upstream", rbac.grant(kube))
        with Proxy(upstream, folder / "proxy") as proxy, postgres(folder / "postgres") as database_url:
            deployment = Deployment(folder, kube, proxy, database_url, jobs_at_once)
            with deployment.airflow as airflow:
                for dag in ("chaos_mpi_blocking", "chaos_pytorch_deferred"):
                    poll(partial(airflow.api.find, f"dags/{dag}"), f"the DAG {dag}")
                airflow.stop("dag-processor")
                yield deployment
