"""One snapshot and the time give one verdict. Every caller that waits for a job gets its verdicts here."""

from dataclasses import replace

from airflow_mpi_provider.lifecycle.clocks import Clocks, apply_limits
from airflow_mpi_provider.lifecycle.ending import ending
from airflow_mpi_provider.lifecycle.snapshot import Pod, Snapshot
from airflow_mpi_provider.lifecycle.verdict import Verdict
from airflow_mpi_provider.lifecycle.waiting import running_since, waiting


def assess(snapshot: Snapshot, now: float, clocks: Clocks | None = None) -> Verdict:
    current = replace(snapshot, pods=tuple(pod for pod in snapshot.pods if not _suspended(pod, snapshot)))
    verdict = ending(current, now)
    if verdict is None:
        assert current.root is not None, "a job without a root object has ended"
        verdict = waiting(current, current.root, now)
        if not verdict.state.terminal:
            clocks = clocks or Clocks(banked_seconds=snapshot.record.run_seconds)
            verdict = apply_limits(verdict, current.root, current.record.limits, clocks, now)
    else:
        verdict = replace(verdict, started_at=running_since(current))
    if verdict.state.terminal and verdict.finished_at is None:
        return replace(verdict, finished_at=now)
    return verdict


def _suspended(pod: Pod, snapshot: Snapshot) -> bool:
    """Whether the pod was deleted by a suspension that is over, which says nothing about the job."""
    root = snapshot.root
    if root is None or root.resumed_at is None or pod.deleted_at is None:
        return False
    if snapshot.ref.backend == "native" and pod.role != snapshot.ref.facts.lead:
        return False  # Suspending the root Job leaves the other Jobs alone.
    return pod.deleted_at <= root.resumed_at or root.predates_resumption(pod)
