"""A real Airflow that reaches one namespace of the sandbox through a proxy, and the ways to break them."""

import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import sandbox
from benchmarks.chaos.plan import Fault, Job
from sandbox.airflow import Airflow
from sandbox.airflow_api import Task, poll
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


class Deployment:
    def __init__(self, folder: Path, kube: Kube, proxy: Proxy, database_url: str, jobs_at_once: int) -> None:
        self.folder, self.kube, self._proxy = folder, kube, proxy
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
        )
        (self.airflow.folder / "config/airflow_local_settings.py").write_text(_LOCAL_SETTINGS)
        shutil.copy(Path(__file__).with_name("dag.py"), self.airflow.dags / "chaos.py")

    def break_service(self, job: Job) -> None:
        """Break something that all jobs depend on."""
        match job.fault:
            case Fault.CUT_API:
                self._proxy.outage(job.outage_seconds)
            case Fault.LOSE_REPLIES:
                for method in ("POST", "PATCH", "DELETE"):
                    self._proxy.lose_reply(method=method, times=2)
            case Fault.EXPIRE_TOKEN:
                self._expire_token()
            case _:
                name = "scheduler" if job.fault is Fault.KILL_SCHEDULER else "triggerer"
                with self._turns[name]:
                    (self.airflow.stop if job.fault is Fault.STOP_TRIGGERER else self.airflow.kill)(name)
                    self.airflow.start(name)

    def signal_worker(self, job: Job, task: Task) -> bool:
        with self._turns["scheduler"]:
            number = signal.SIGKILL if job.fault is Fault.KILL_WORKER else signal.SIGTERM
            return self.airflow.signal_task(task, number)

    def cut_node(self, job: Job) -> str:
        """Take the node of one of the job's pods off the network, and return that pod's name."""
        pod = self.kube.list("pods", f"chaos={job.name},airflow-mpi/role={job.victim}")[-1]
        self.nodes.cut(pod["spec"]["nodeName"])
        return str(pod["metadata"]["name"])

    def evict(self, job: Job) -> str | None:
        """Evict one of the job's pods, and return its name if there was one."""
        for name in self.kube.names("pods", f"chaos={job.name},airflow-mpi/role={job.victim}")[-1:]:
            try:
                self.kube.evict(name)
            except KubeError as error:
                if error.status == 404:
                    return None
                raise
            return str(name)
        return None

    def _expire_token(self) -> None:
        with self._turns["token"]:
            token = secrets.token_hex(16)
            draft = self._token_file.with_suffix(".new")
            draft.write_text(token)
            draft.replace(self._token_file)
            self._proxy.accept_tokens(token)
            self._proxy.cut_streams()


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
