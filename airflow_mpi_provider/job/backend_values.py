"""The values that the runner and a back end pass to each other."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.job.stored.status import JobRef, Status
from airflow_mpi_provider.job.stored.tracking import Record

if TYPE_CHECKING:
    from airflow_mpi_provider.job.spec.code_archive import CodeArchive

Log = Callable[[str], None]


class LogGoneError(Exception):
    """The container has no log: it never started, or its pod no longer exists."""


class LogQuery(NamedTuple):
    container: str | None = None
    since: str | None = None
    """A line's timestamp. Somewhat older lines may come too."""
    tail: int | None = None
    follow: bool = False


class CodeStore(Protocol):
    """Object storage for large code. Its methods block, and raise `ClusterError` or `InvalidJobError`."""

    def put(self, url: str, archive: "CodeArchive") -> bool:
        """Upload the archive unless it is there. Returns whether it was uploaded."""

    def link(self, url: str) -> str:
        """A URL that gives the archive to anyone, for some days at most. The archive must be there."""


class JobPlan(Protocol):
    """What a back end is going to create for one attempt."""

    @property
    def record(self) -> Record: ...

    def shown(self) -> list[dict[str, Any]]:
        """For the user to see, without secrets."""


@dataclass(frozen=True)
class UnknownJob:
    """A job with our labels that this release cannot read, and so never changes."""

    name: str
    namespace: str
    kind: str
    backend: str
    resource: str
    reason: str = "a later release made it, or its labels or annotations are damaged"

    def summary(self) -> dict[str, Any]:
        """With the keys of `Status.summary`."""
        ref = JobRef.model_construct(**vars(self))
        return Status.submitted(ref).summary() | {"state": "Unknown"}

    def error(self) -> ClusterError:
        return ClusterError(
            f"Job {self.name} cannot be read, and was left alone: {self.reason}. Upgrade this package, or "
            f"run `kubectl delete {self.resource} {self.name} --namespace {self.namespace}`."
        )
