"""Holds what Airflow says of a job against the marks that its program left. It uses none of the product."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise

from benchmarks.chaos.plan import CRASH_CODE, CrashOutcome, Fault, Job

READ_SECONDS = 10.0
"""Airflow must have read a pod that was within its reach for this long."""


@dataclass(frozen=True)
class Execution:
    """An unbroken stretch of one run's marks. Two runs at the same time make many."""

    run: str
    pods: str
    """Those of its ranks and of its launcher, with commas between them."""
    ended: bool

    def involves(self, victim: str) -> bool:
        """:param victim: the name of a pod, or the id of a run."""
        return victim in (self.run, *self.pods.split(","))


def executions(marks: str) -> list[Execution]:
    rows = [line.split() for line in marks.split("\n")[:-1]]
    return [
        Execution(run, pods, any(row[0] == "end" for row in stretch))
        for (run, pods), stretch in groupby(rows, key=lambda row: (row[1], row[2]))
    ]


@dataclass(frozen=True)
class Strike:
    """A fault that found its target. A worker or a pod may have gone a moment before its fault."""

    fault: Fault
    victim: str | None = None
    """The pod that was evicted or lost its node, or the run that was made to hang or crash."""


def is_disrupted(execution: Execution, strike: Strike) -> bool:
    """Whether this strike is a reason to restart this run."""
    return strike.fault is not Fault.CRASH and strike.victim is not None and execution.involves(strike.victim)


@dataclass(frozen=True)
class Evidence:
    job: Job
    executions: list[Execution]
    state: str | None
    tries: int
    strikes: tuple[Strike, ...] = ()
    lead_lasted_seconds: float = math.inf
    """How long an evicted lead's pod still existed. Time in which Airflow was cut off or down is left out."""
    result: object = None
    error: str = ""
    """The last try's exception, as class and message."""
    log: str = ""

    @property
    def missed(self) -> int:
        """How many of the planned faults found no target."""
        return len(self.job.faults) - len(self.strikes)

    @property
    def account(self) -> str:
        return f"{self.state} ({self.error or self.result})"

    def struck(self, fault: Fault) -> bool:
        return any(strike.fault is fault for strike in self.strikes)

    def disruptions(self, execution: Execution) -> set[Strike]:
        return {strike for strike in self.strikes if is_disrupted(execution, strike)}

    def crash_outcome(self, execution: Execution) -> CrashOutcome | None:
        """What the crash of this run must lead to, or None if it did not crash."""
        if Strike(Fault.CRASH, execution.run) not in self.strikes:
            return None
        return self.job.crash_outcome if self.disruptions(execution) else CrashOutcome.FAILS

    def lost_its_lead_unread(self, execution: Execution) -> bool:
        """Whether the pod that held this run's result and exit code was removed before it could be read."""
        was_evicted = any(strike.fault is Fault.EVICT_LAUNCHER for strike in self.disruptions(execution))
        return was_evicted and self.lead_lasted_seconds < READ_SECONDS

    def failed_with(self, exception: str) -> bool:
        return self.state == "failed" and self.error.startswith(exception)


def wrong_verdict(evidence: Evidence) -> str | None:
    """What the task's end should have been, if it differs from what its last run did."""
    if not evidence.executions:
        return f"its program never ran, and the task is {evidence.account}"
    *earlier, last = evidence.executions
    had_to_fail = any(evidence.crash_outcome(each) is CrashOutcome.FAILS for each in earlier)
    if had_to_fail and evidence.tries == 1:
        return f"its rank crashed before any disruption, but it restarted and the task is {evidence.account}"
    if evidence.disruptions(last) and not evidence.job.max_restarts:
        return _wrong_disruption(evidence)
    crash_outcome = evidence.crash_outcome(last)
    if crash_outcome is CrashOutcome.RESTARTS:
        return f"its rank crashed after a disruption, but it did not restart: the task is {evidence.account}"
    if crash_outcome is not None:
        return _wrong_failure(evidence, last, CRASH_CODE)
    if not last.ended:
        return f"its program did not run to its end, and the task is {evidence.account}"
    if evidence.job.exit_code:
        return _wrong_failure(evidence, last, evidence.job.exit_code)
    return _wrong_success(evidence, last)


def _wrong_disruption(evidence: Evidence) -> str | None:
    if evidence.failed_with("JobDisruptedError"):
        return None
    return f"it was evicted with no restart left, but the task is {evidence.account}"


def _wrong_failure(evidence: Evidence, last: Execution, code: int) -> str | None:
    names_code = re.search(rf"exit code {code}\b", evidence.error) is not None
    if evidence.failed_with("JobFailedError") and (names_code or evidence.lost_its_lead_unread(last)):
        return None
    return f"run {last.run} exited with {code}, but the task is {evidence.account}"


def _wrong_success(evidence: Evidence, last: Execution) -> str | None:
    # The program prints its run's id only as its result, so a task log that has the id has read the result.
    may_lack_result = evidence.lost_its_lead_unread(last) and last.run not in evidence.log
    right_results = (last.run, None) if may_lack_result else (last.run,)
    if evidence.state == "success" and evidence.result in right_results:
        return None
    return f"run {last.run} exited with 0, but the task is {evidence.account}"


def wrong_culprit(evidence: Evidence) -> str | None:
    culprit = str(evidence.job.culprit)
    said_to_hang = set(re.findall(r"(?i)rank (\d+) in pod \S+(?: on node \S+)? hangs", evidence.log))
    hung = {culprit} if evidence.struck(Fault.HANG) else set()
    if said_to_hang != hung:
        return f"the ranks that are said to hang are {sorted(said_to_hang)}; the culprit is {culprit}"
    if not evidence.error.startswith("JobFailedError"):
        return None
    blamed = re.match(r"JobFailedError: Rank (\d+)", evidence.error)
    if blamed and blamed[1] == culprit:
        return None
    if not blamed and evidence.executions and evidence.lost_its_lead_unread(evidence.executions[-1]):
        return None
    return f"rank {culprit} failed, but the task says {evidence.error}"


def second_runs(evidence: Evidence) -> Iterator[str]:
    """A further run is requested by a fault, or by one of Airflow's retries of a job that had failed."""
    retries = evidence.tries - 1
    seen = set()
    for earlier, later in pairwise(evidence.executions):
        seen.add(earlier.run)
        if later.run in seen:
            yield f"runs {earlier.run} and {later.run} were alive at the same time"
            return
        if _is_restart(evidence, earlier, later):
            continue
        if retries and _may_be_retried(evidence, earlier):
            retries -= 1
            continue
        yield f"run {later.run} on {later.pods} followed {earlier.run} on {earlier.pods}"


def _is_restart(evidence: Evidence, earlier: Execution, later: Execution) -> bool:
    """Each disruption allows one restart: that which leaves its victim behind."""
    if not evidence.job.max_restarts or evidence.crash_outcome(earlier) is CrashOutcome.FAILS:
        return False
    return bool(evidence.disruptions(earlier) - evidence.disruptions(later))


def _may_be_retried(evidence: Evidence, execution: Execution) -> bool:
    if evidence.disruptions(execution) or evidence.crash_outcome(execution) is not None:
        return True
    return execution.ended and evidence.job.exit_code != 0
