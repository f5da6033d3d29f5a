"""Holds what Airflow says of a job against the marks that its program left. It uses none of the product."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise

from benchmarks.chaos.plan import CRASH_CODE, MOVES, Change, CrashOutcome, Fault, Job

READ_SECONDS = 10.0
"""Airflow must have read a pod that was within its reach for this long."""
_PASSED_OVER = "With the task's own parameters, the cluster cannot be used."


@dataclass(frozen=True)
class Execution:
    """An unbroken stretch of one run's marks. Two runs at the same time make many."""

    run: str
    pods: str
    """Those of its ranks and of its launcher, with commas between them."""
    job_id: str
    alternative: int
    restart: int
    workers: int
    marks: tuple[str, ...]

    @property
    def ended(self) -> bool:
        return "end" in self.marks

    @property
    def saved(self) -> bool:
        return "saved" in self.marks

    def involves(self, victim: str) -> bool:
        """:param victim: the name of a pod, or the id of a run or of a job."""
        return victim in (self.run, self.job_id, *self.pods.split(","))


def executions(marks: str) -> list[Execution]:
    rows = [line.split() for line in marks.split("\n")[:-1]]
    found = []
    for (run, pods, job_id, alternative, restart, workers), stretch in groupby(rows, key=lambda row: row[1:]):
        words = tuple(row[0] for row in stretch)
        found.append(Execution(run, pods, job_id, int(alternative), int(restart), int(workers), words))
    return found


@dataclass(frozen=True)
class Strike:
    """A fault or a change that found its target. A worker or a pod may have gone a moment before it."""

    fault: Fault | Change
    victim: str | None = None
    """The pod that was evicted or lost its node, the run that was made to hang, crash or pause, or the id
    of the job whose task was cleared."""


@dataclass(frozen=True)
class Pause:
    """What was seen of a pause whose task was not cleared meanwhile."""

    exit_code: int
    live_pods: tuple[str, ...] = ()
    """Those that had not stopped when the command returned, or that were there just before ``resume``."""
    marks_while_paused: int = 0
    resume_exit_code: int = 0


@dataclass(frozen=True)
class Summary:
    """What a task that succeeded says of its job."""

    job_id: str
    alternative: int
    restarts: int
    workers: int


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
    summary: Summary | None = None
    pauses: tuple[Pause, ...] = ()
    stuck_at: Change | None = None
    """The change after which the job did not come to run in the right place at the right size."""
    stray_pods: tuple[str, ...] = ()
    """Those of another alternative, or from before a clear, that had not stopped while the job ran."""

    @property
    def missed(self) -> int:
        """How many of the planned faults found no target."""
        return len(self.job.faults) - sum(isinstance(strike.fault, Fault) for strike in self.strikes)

    @property
    def account(self) -> str:
        return f"{self.state} ({self.error or self.result})"

    def struck(self, fault: Fault | Change) -> bool:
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
    if evidence.disruptions(last) and not evidence.job.may_restart:
        return _wrong_disruption(evidence)
    crash_outcome = evidence.crash_outcome(last)
    if crash_outcome is CrashOutcome.RESTARTS:
        return f"its rank crashed after a disruption, but it did not restart: the task is {evidence.account}"
    if crash_outcome is not None:
        return _wrong_failure(evidence, last, CRASH_CODE)
    if Strike(Fault.CLEAR, last.job_id) in evidence.strikes:
        return f"no job ran after its task was cleared, and the task is {evidence.account}"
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


def wrong_summary(evidence: Evidence) -> str | None:
    """What the task's result should have said of its last run."""
    if evidence.summary is None or not evidence.executions:
        return None
    last = evidence.executions[-1]
    # A lead that is evicted as the program ends may be followed by one that starts no ranks.
    restarts = last.restart if evidence.job.stages else evidence.summary.restarts
    right = Summary(last.job_id, last.alternative, restarts, last.workers)
    return None if evidence.summary == right else f"the task says {evidence.summary}, and not {right}"


def wrong_changes(evidence: Evidence) -> Iterator[str]:
    """Each move, size or pause that was not what the job's capacity and its user asked for."""
    if evidence.stuck_at:
        yield f'it did not run as it should after "{evidence.stuck_at}"'
    for execution in evidence.executions:
        if execution.workers not in _right_sizes(evidence.job, execution):
            yield f"run {execution.run} had {execution.workers} workers"
    has_lost_pool = any(map(evidence.struck, MOVES))
    # The fault of any job can keep this one from reaching its first cluster.
    may_move = has_lost_pool or _PASSED_OVER in evidence.log
    if not may_move and any(execution.alternative for execution in evidence.executions):
        yield "it moved although its first pool had room"
    for pause in evidence.pauses:
        yield from _wrong_pause(pause)
    for execution in evidence.executions:
        if evidence.disruptions(execution) == {Strike(Change.PAUSE, execution.run)} and not execution.saved:
            yield f"run {execution.run} was paused without its time to save"


def _right_sizes(job: Job, execution: Execution) -> range:
    if execution.alternative:
        return range(job.alternative_workers, job.alternative_workers + 1)
    return range(job.min_workers or job.workers, job.workers + 1)


def _wrong_pause(pause: Pause) -> Iterator[str]:
    if pause.exit_code:
        yield f"pause exited with {pause.exit_code}"
        return
    if pause.live_pods:
        yield f"it was paused, but held {', '.join(pause.live_pods)}"
    if pause.marks_while_paused:
        yield "its program ran while it was paused"
    if pause.resume_exit_code:
        yield f"resume exited with {pause.resume_exit_code}"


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
    """A further run is requested by a fault, a change, or one of Airflow's retries of a failed job."""
    if evidence.stray_pods:
        yield f"it ran while it still had {', '.join(evidence.stray_pods)}"
    retries = evidence.tries - 1
    seen = set()
    for earlier, later in pairwise(evidence.executions):
        seen.add(earlier.run)
        if later.run in seen:
            yield f"runs {earlier.run} and {later.run} were alive at the same time"
            return
        if later.job_id != earlier.job_id and Strike(Fault.CLEAR, earlier.job_id) not in evidence.strikes:
            yield f"job {later.job_id} followed job {earlier.job_id} without a clear"
            continue
        if _is_restart(evidence, earlier, later) or _is_growth(evidence, earlier, later):
            continue
        if retries and _may_be_retried(evidence, earlier):
            retries -= 1
            continue
        yield f"run {later.run} on {later.pods} followed {earlier.run} on {earlier.pods}"


def _is_restart(evidence: Evidence, earlier: Execution, later: Execution) -> bool:
    """Each disruption allows one restart: that which leaves its victim behind."""
    if not evidence.job.may_restart or evidence.crash_outcome(earlier) is CrashOutcome.FAILS:
        return False
    return bool(evidence.disruptions(earlier) - evidence.disruptions(later))


def _is_growth(evidence: Evidence, earlier: Execution, later: Execution) -> bool:
    """A pod that is slow to start also makes a job grow, so this needs no change of the pool."""
    if evidence.job.min_workers is None or earlier.ended or later.alternative != earlier.alternative:
        return False
    return later.workers > earlier.workers


def _may_be_retried(evidence: Evidence, execution: Execution) -> bool:
    # A job with stages has restarts for all its faults, so none of them makes it fail.
    was_disrupted = bool(evidence.disruptions(execution)) and not evidence.job.stages
    if was_disrupted or evidence.crash_outcome(execution) is not None:
        return True
    return execution.ended and evidence.job.exit_code != 0
