"""A real Airflow that reaches namespaces of the sandbox through proxies, and the ways to break them."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import sandbox
from benchmarks.chaos.plan import Fault, Job, Place
from benchmarks.chaos.sites import OTHER_CONNECTION, Root, Site, open_sites
from sandbox.airflow import Airflow
from sandbox.airflow_api import Task, poll
from sandbox.layout import CHECKOUT, HOME
from sandbox.node import FURTHER
from sandbox.proxy import Proxy
from sandbox.system import locked
from tests.support.kube import Kube, KubeError
from tests.support.postgres import postgres
from tests.support.servers import Nodes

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
    def __init__(
        self,
        folder: Path,
        sites: dict[Place, Site],
        proxy: Proxy,
        other_proxy: Proxy,
        database_url: str,
        jobs_at_once: int,
    ) -> None:
        self.folder = folder
        self.sites = sites
        kube = sites[Place.SAME_NAMESPACE].kube
        self.kube = kube
        self._proxy = proxy
        self._other_proxy = other_proxy
        self._unable_to_read_until = 0.0
        self.closing = threading.Event()
        self.nodes = Nodes(kube, tuple(node.name for node in FURTHER[:2]))
        self._token_file = folder / "token"
        self._turns = {name: threading.Lock() for name in ("token", "scheduler", "triggerer")}
        self._expire_token()
        kubeconfig = proxy.write_kubeconfig(folder / "kubeconfig", {"tokenFile": str(self._token_file)})
        connection = {"kube_config_path": str(kubeconfig), "namespace": kube.namespace}
        other_connection = {
            "kube_config_path": str(other_proxy.kubeconfig),
            "namespace": sites[Place.OTHER_CONNECTION].kube.namespace,
        }
        self.airflow = Airflow(
            folder / "airflow",
            connections={"kubernetes_default": connection, OTHER_CONNECTION: other_connection},
            settings=_SETTINGS | {"core.parallelism": jobs_at_once},
            database_url=database_url,
            # The installed package may be that of another work tree.
            variables={"PYTHONPATH": _python_path()},
        )
        (self.airflow.folder / "config/airflow_local_settings.py").write_text(_LOCAL_SETTINGS)
        shutil.copy(Path(__file__).with_name("dag.py"), self.airflow.dags / "chaos.py")

    def further_nodes(self) -> AbstractContextManager[None]:
        """Keep them for the job that is to lose one, so that no other job or test has an unplanned fault."""
        return locked(HOME / "nodes.lock")

    def command(self, verb: str, root: Root) -> subprocess.Popen[bytes]:
        """Start ``airflow-mpi`` as a user does, whose way to the cluster is not Airflow's."""
        arguments = [verb, root.name, "--namespace", root.site.kube.namespace]
        variables = {"KUBECONFIG": str(root.site.kubeconfig), "PYTHONPATH": _python_path()}
        program = Path(sys.executable).with_name("airflow-mpi")
        with (self.folder / "commands.log").open("ab") as log:
            return subprocess.Popen([program, *arguments], env=variables, stdout=log, stderr=log)

    def break_service(self, fault: Fault, outage_seconds: float) -> None:
        """Break something that all jobs depend on."""
        match fault:
            case Fault.CUT_API:
                self._proxy.outage(outage_seconds)
                self._note_unable_to_read(outage_seconds + _RECONNECT_SECONDS)
            case Fault.CUT_OTHER_API:
                self._other_proxy.outage(outage_seconds)
            case Fault.LOSE_REPLIES:
                for method in ("POST", "PATCH", "DELETE"):
                    self._proxy.lose_reply(method=method, times=2)
                    self._other_proxy.lose_reply(method=method, times=2)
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
        return str(names[-1]) if names and self.evict_pod(names[-1]) else None

    def evict_pod(self, name: str) -> bool:
        """Returns False if there is no such pod in the first namespace."""
        try:
            self.kube.evict(name)
        except KubeError as error:
            if error.status == 404:
                return False
            raise
        return True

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
    """It gives other processes the product that this one would import."""
    product = find_spec("airflow_mpi_provider")
    assert product is not None and product.origin is not None
    folders = (str(Path(product.origin).parents[1]), str(CHECKOUT), os.environ.get("PYTHONPATH"))
    return os.pathsep.join(folder for folder in folders if folder)


@contextmanager
def open_deployment(folder: Path, jobs_at_once: int) -> Iterator[Deployment]:
    with ExitStack() as stack:
        admin = stack.enter_context(closing(Kube(sandbox.KUBECONFIG)))
        sites = stack.enter_context(open_sites(admin, folder))
        proxy = stack.enter_context(Proxy(sites[Place.SAME_NAMESPACE].kubeconfig, folder / "proxy"))
        other_proxy = stack.enter_context(
            Proxy(sites[Place.OTHER_CONNECTION].kubeconfig, folder / "other-proxy")
        )
        database_url = stack.enter_context(postgres(folder / "postgres"))
        deployment = Deployment(folder, sites, proxy, other_proxy, database_url, jobs_at_once)
        airflow = stack.enter_context(deployment.airflow)
        for dag in ("chaos_mpi_blocking", "chaos_pytorch_deferred"):
            poll(partial(airflow.api.find, f"dags/{dag}"), f"the DAG {dag}")
        airflow.stop("dag-processor")
        yield deployment
