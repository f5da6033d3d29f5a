"""Holds what Airflow says of a job against the marks that its program left. It uses none of the product."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise

from benchmarks.chaos.plan import Fault, Job, Moment


@dataclass(frozen=True)
class Execution:
    """An unbroken stretch of one run's marks. Two runs at the same time make many."""

    run: str
    pods: str
    """Those of its ranks, with commas between them."""
    ended: bool

    def involves(self, victim: str | None) -> bool:
        """:param victim: the name of a pod, which begins PREFIX-ID-ATTEMPT-ROLE, or the id of a run."""
        *attempt, role = [*(victim or "").split("-"), "", "", ""][:4]
        its_launcher = role == "launcher" and self.pods.split("-")[:3] == attempt
        return its_launcher or victim in (self.run, *self.pods.split(","))


def executions(marks: str) -> list[Execution]:
    rows = [line.split() for line in marks.split("\n")[:-1]]
    return [
        Execution(run, pods, any(row[0] == "end" for row in stretch))
        for (run, pods), stretch in groupby(rows, key=lambda row: (row[1], row[2]))
    ]


@dataclass(frozen=True)
class Evidence:
    job: Job
    executions: list[Execution]
    state: str | None
    tries: int
    struck: bool = True
    """Whether the fault found its target; a worker or a pod may have gone a moment earlier."""
    victim: str | None = None
    """The pod that was evicted or lost its node, or the run that was made to hang."""
    result: object = None
    error: str = ""
    """The last try's exception, as class and message."""

    log: str = ""

    def hit(self, execution: Execution) -> bool:
        return execution.involves(self.victim)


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


def wrong_culprit(evidence: Evidence) -> str | None:
    job, right = evidence.job, {str(evidence.job.culprit)}
    hung = set(re.findall(r"(?i)rank (\d+) in pod \S+(?: on node \S+)? hangs", evidence.log))
    if hung != (right if job.fault is Fault.HANG and evidence.struck else set()):
        return f"the ranks that are said to hang are {sorted(hung)}; the culprit is {job.culprit}"
    failed = set(re.findall(r"^JobFailedError: Rank (\d+)", evidence.error))
    erased = (job.fault, job.moment) == (Fault.EVICT_LAUNCHER, Moment.ENDED) and not failed
    if evidence.error.startswith("JobFailedError") and failed != right and not erased:
        return f"rank {job.culprit} failed, but the task says {evidence.error}"
    return None


def second_runs(evidence: Evidence) -> Iterator[str]:
    """A further run is requested by the fault, or by one of Airflow's retries of a job that had failed."""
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
        yield f"run {later.run} on {later.pods} followed {earlier.run} on {earlier.pods}"
