"""The namespaces in which jobs run, and what an admin sees of the jobs there."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.chaos.plan import Job, Place
from tests.support import rbac
from tests.support.kube import Kube
from tests.support.servers import fresh_namespace

OTHER_CONNECTION = "other_cluster"
_JOB_ID = "airflow-mpi/job-id"
_KIND = "airflow-mpi/kind"
_OUTCOME = "airflow-mpi/outcome"
_EXPIRES = "airflow-mpi/expires"
_PAUSE = "airflow-mpi/pause"
_ROOTS = ("jobs", "mpijobs", "pytorchjobs")
_PARTS = ("configmaps", "secrets", "services")


@dataclass(frozen=True)
class Root:
    """The object that stands for one attempt of a job."""

    site: "Site"
    name: str
    job_id: str
    alternative: int
    has_outcome: bool
    is_paused: bool


@dataclass(frozen=True)
class LivePod:
    name: str
    job_id: str
    alternative: int


@dataclass(frozen=True)
class Site:
    kube: Kube
    kubeconfig: Path
    """That of an account which has the product's roles here."""

    def roots(self, job: Job) -> list[Root]:
        plural = "jobs" if job.backend == "native" else f"{job.kind}jobs"
        roots = []
        for each in self.kube.list(plural, f"chaos={job.name},{_KIND}"):
            metadata = each["metadata"]
            root = Root(
                site=self,
                name=metadata["name"],
                job_id=metadata["labels"][_JOB_ID],
                alternative=int(metadata["labels"]["alternative"]),
                has_outcome=_OUTCOME in metadata["annotations"],
                is_paused=_PAUSE in metadata["annotations"],
            )
            roots.append(root)
        return roots

    def live_pods(self, job: Job) -> list[LivePod]:
        pods = []
        for each in self.kube.list(
            "pods", f"chaos={job.name}", "status.phase!=Succeeded,status.phase!=Failed"
        ):
            labels = each["metadata"]["labels"]
            pods.append(LivePod(each["metadata"]["name"], labels[_JOB_ID], int(labels["alternative"])))
        return pods

    def leftovers(self) -> Iterator[str]:
        """Once all tasks have ended, only the record of a job may remain, with the objects that it owns."""
        namespace = self.kube.namespace
        for pod in self.kube.pods():
            yield f"pod {namespace}/{pod['metadata']['name']} is {pod['status']['phase']}"
        for plural in filter(self.kube.serves, (*_ROOTS, *_PARTS)):
            for each in self.kube.list(plural, _JOB_ID):
                metadata = each["metadata"]
                is_record = _OUTCOME in metadata.get("annotations", {}) and _EXPIRES in metadata["labels"]
                if not (is_record or metadata.get("ownerReferences")):
                    yield f"{namespace}/{plural}/{metadata['name']} has no owner, and does not expire"


@contextmanager
def open_sites(admin: Kube, folder: Path) -> Iterator[dict[Place, Site]]:
    """Each connection has an account of its own, so a request through the wrong one is refused."""
    with (
        fresh_namespace(admin, "chaos") as first,
        fresh_namespace(admin, "chaos-namespace") as second,
        fresh_namespace(admin, "chaos-connection") as third,
    ):
        kubeconfig = first.write_kubeconfig(folder / "upstream", rbac.grant(first))
        other_kubeconfig = third.write_kubeconfig(folder / "other-upstream", rbac.grant(third))
        _share_roles(second, first.namespace)
        yield {
            Place.SAME_NAMESPACE: Site(first, kubeconfig),
            Place.OTHER_NAMESPACE: Site(second, kubeconfig),
            Place.OTHER_CONNECTION: Site(third, other_kubeconfig),
        }


def _share_roles(kube: Kube, accounts_namespace: str) -> None:
    """Give the product's roles in the namespace of ``kube`` to the account of another namespace."""
    rbac.grant(kube)
    account = {"kind": "ServiceAccount", "name": rbac.ACCOUNT, "namespace": accounts_namespace}
    for name in kube.names("rolebindings"):
        kube.patch("rolebindings", name, {"subjects": [account]})
