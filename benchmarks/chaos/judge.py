"""Holds what Airflow says of a job against the marks that its program left. It uses none of the product."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise

from benchmarks.chaos.plan import Fault, Job, Moment


@dataclass(frozen=True)
class Execution:
    """An unbroken stretch of one run's marks. Two runs at the same time make many."""

    run: str
    host: str
    ended: bool


def executions(marks: str) -> list[Execution]:
    rows = [line.split() for line in marks.split("\n")[:-1]]
    return [
        Execution(run, host, any(row[0] == "end" for row in stretch))
        for (run, host), stretch in groupby(rows, key=lambda row: (row[1], row[2]))
    ]


@dataclass(frozen=True)
class Evidence:
    job: Job
    executions: list[Execution]
    state: str | None
    tries: int
    struck: bool = True
    """Whether the fault found its target; a worker or a pod may have gone a moment earlier."""
    evicted: str | None = None
    """The name of the evicted pod."""
    result: object = None
    error: str = ""
    """The last try's exception, as class and message."""

    def hit(self, execution: Execution) -> bool:
        return self.evicted is not None and same_attempt(self.evicted, execution.host)


def same_attempt(pod: str, other: str) -> bool:
    """Pods are named PREFIX-ID-ATTEMPT-ROLE…"""
    return pod.split("-")[:3] == other.split("-")[:3]


def wrong_verdict(evidence: Evidence) -> str | None:
    job, last = evidence.job, evidence.executions[-1] if evidence.executions else None
    said = f"{evidence.state} ({evidence.error or evidence.result})"
    if last and evidence.hit(last) and not job.max_restarts:
        right = evidence.state == "failed" and evidence.error.startswith("JobDisruptedError")
        return None if right else f"it was evicted with no restart left, but the task is {said}"
    if not (last and last.ended):
        return f"its program did not run to its end, and the task is {said}"
    # The result and the exit code are in the launcher's log and status, which go with its pod.
    erased = evidence.hit(last) and (job.fault, job.moment) == (Fault.EVICT_LAUNCHER, Moment.ENDED)
    if job.exit_code:
        told = erased or f"exit code {job.exit_code}" in evidence.error
        right = evidence.state == "failed" and evidence.error.startswith("JobFailedError") and told
    else:
        told = evidence.result == last.run or (erased and evidence.result is None)
        right = evidence.state == "success" and told
    return None if right else f"run {last.run} exited with {job.exit_code}, but the task is {said}"


def second_runs(evidence: Evidence) -> Iterator[str]:
    """A further run is requested by an eviction, or by one of Airflow's retries of a job that had failed."""
    retries, seen = evidence.tries - 1, set()
    for earlier, later in pairwise(evidence.executions):
        seen.add(earlier.run)
        if later.run in seen:
            yield f"runs {earlier.run} and {later.run} were alive at the same time"
            return
        hit = evidence.hit(earlier)
        if hit and evidence.job.max_restarts and not evidence.hit(later):
            continue
        if retries and (hit or (earlier.ended and evidence.job.exit_code)):
            retries -= 1
            continue
        yield f"run {later.run} on {later.host} followed {earlier.run} on {earlier.host}"
