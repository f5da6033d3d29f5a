"""When a run must stop, why it has ended, and whether the job restarts.

This module is pure. The lead calls it with what its workers report. For a job without the agent, Airflow
reads the log into the same events and calls it too. Each decision is a list of rules, in their order.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import Callable, Sequence

from . import events
from .culprits import Findings, culprit, culprit_of_wait, is_victim, last_output
from .events import Breach, Culprit, Departure, GpuFault, Hang, Interruption, Mistake, Verdict
from .output import patterns

_SIMULTANEOUS_SECONDS = 2.0
"""A rank can fail for the loss of a worker this long before the lead hears of that loss."""
_IN_FLIGHT_SECONDS = 0.5
"""A worker's last message can reach the lead this long after it was sent."""
_SETTLE_SECONDS = 2.0
"""A rank that has raised can take this much longer to exit than those that it takes with it."""
_LAST_LINES_SECONDS = 1.0
"""The time that the other ranks get to print their own errors, when the job will not restart."""
_MOST_GPU_FAULTS = 16
_RECOVERY_SECONDS = 30.0
"""The time that ranks get to show progress again after a cut, before their silence counts as a stall."""


@dataclass(frozen=True)
class Evidence:
    """All that is known of one run of the ranks. Times are seconds on one clock."""

    findings: Findings = field(default_factory=Findings)
    failed_at: float | None = None
    """When a rank failed that the program cannot do without."""
    caught_up_at: float | None = None
    """Until when the lead waited for reports that a broken connection had held up, after that failure."""
    program_code: int | None = None
    """The exit code of the program as a whole, once it has ended by itself."""
    departures: Sequence[Departure] = ()
    interruption: Interruption | None = None
    silent_since: float | None = None
    """The last sign of progress. None while a pod is out of reach, since silence then shows no hang."""
    unreachable_at: float = -math.inf
    """When a pod was last out of reach."""
    stalled_at: float | None = None
    """When the run was stopped for its silence."""
    hang: Hang | None = None
    mistake: Mistake | None = None
    """What the probes prove."""
    breach: Breach | None = None
    starts_launcher: bool = False
    """The command runs once for each rank, and has turned out to start a launcher."""
    gpu_faults: Sequence[GpuFault] = ()
    """Found before the run, or after its ranks had failed or hung."""
    newcomers: int = 0
    """How many further workers the run is stopped for."""


@dataclass(frozen=True)
class Policy:
    restart_on: Sequence[str | int] = ()
    has_restart: bool = False
    """The budget allows another."""
    stall_limit: float | None = None
    replaces_evicted: bool = False
    """A worker's Job makes another pod when that worker is told to stop."""
    replaces_any: bool = False
    """Someone starts a pod for any worker that the lead gives up, or the job can go on without that."""
    replaces_lead: bool = False
    """The lead can hand over to another, while the workers stay."""


# When a run must stop.


def _stop_for_news(evidence: Evidence, policy: Policy) -> float:
    has_ended = evidence.program_code is not None
    findings = (evidence.mistake, evidence.breach, evidence.starts_launcher)
    news = (has_ended, evidence.interruption, evidence.departures, *findings)
    return -math.inf if any(news) else math.inf


def _stop_for_failure(evidence: Evidence, policy: Policy) -> float:
    if evidence.failed_at is None:
        return math.inf
    suspect = culprit(evidence.findings)
    if suspect is None or suspect.exit_code is None or is_victim(suspect):
        return evidence.failed_at + _SETTLE_SECONDS
    if policy.has_restart and is_restartable(judge(evidence), policy.restart_on):
        return evidence.failed_at
    return evidence.failed_at + _LAST_LINES_SECONDS


def lacks_culprit(evidence: Evidence) -> bool:
    """Whether ranks have failed for the loss of a peer, and nothing shows what has happened to that peer."""
    is_explained = evidence.interruption or evidence.departures or evidence.hang or evidence.breach
    if evidence.failed_at is None or is_explained:
        return False
    suspect = culprit(evidence.findings)
    return suspect is not None and is_victim(suspect)


def stall_time(evidence: Evidence, policy: Policy) -> float:
    """When the run counts as stalled, unless it shows progress before."""
    if evidence.silent_since is None or not policy.stall_limit or evidence.failed_at is not None:
        return math.inf
    recovered_at = evidence.unreachable_at + min(policy.stall_limit, _RECOVERY_SECONDS)
    return max(evidence.silent_since + policy.stall_limit, recovered_at)


def stop_time(evidence: Evidence, policy: Policy) -> float:
    """When the run must be stopped, unless something else happens before."""
    return min(rule(evidence, policy) for rule in (_stop_for_news, _stop_for_failure, stall_time))


# Why the run has ended.


def _had_failed_before(evidence: Evidence, moment: float, margin: float = _SIMULTANEOUS_SECONDS) -> bool:
    moments = (evidence.caught_up_at, evidence.failed_at, evidence.stalled_at)
    trouble_at = next((each for each in moments if each is not None), math.inf)
    return moment > trouble_at + margin


def _broke_a_limit(evidence: Evidence) -> Verdict | None:
    """It stands whatever has happened since. A restart would go on from a model that has diverged."""
    breach = evidence.breach
    if breach is None:
        return None
    return Verdict(breach.cause, breach.reason, 1, culprit=Culprit(breach.rank, breach.pod))


def _interrupted(evidence: Evidence) -> Verdict | None:
    interruption = evidence.interruption
    if interruption is None:
        return None
    if interruption.word == events.TERMINATED and _had_failed_before(evidence, interruption.at):
        return None
    if interruption.word != events.RUN_TIMEOUT:
        return Verdict(events.DISRUPTION, interruption.reason, termination_message=interruption.word)
    waited_for = culprit_of_wait(evidence.findings, only_last_output=True)
    return Verdict(events.TIME_LIMIT, interruption.reason, None, interruption.word, waited_for)


_DEPARTURE_REASONS = {
    events.WORKER_TERMINATED: "pod {pod} was evicted or deleted",
    events.WORKER_SILENT: "pod {pod} stopped answering",
    events.WORKER_FENCED: "pod {pod} and the lead could not reach each other for a while",
    events.WORKER_LOST: "lost worker {host}",
}


def _worker_left_first(evidence: Evidence) -> Verdict | None:
    """The loss of a worker makes the other ranks fail, but excuses no failure that came before it."""
    first = min(evidence.departures, key=lambda departure: departure.began_at, default=None)
    if first is None:
        return None
    # A silent worker was still heard at that time, so its loss has caused nothing before it.
    margin = _IN_FLIGHT_SECONDS if first.word == events.WORKER_SILENT else _SIMULTANEOUS_SECONDS
    if _had_failed_before(evidence, first.began_at, margin):
        return None
    return Verdict(
        events.DISRUPTION,
        _DEPARTURE_REASONS[first.word].format(pod=first.pod, host=first.host),
        termination_message=f"{first.word} {first.host}",
        began_at=first.began_at,
    )


def _started_a_launcher(evidence: Evidence) -> Verdict | None:
    if not evidence.starts_launcher:
        return None
    return Verdict(events.LAUNCHER, "the command starts a launcher, so it has to run once in each pod", 1)


def _mistaken(mistake: Mistake) -> Verdict:
    subject = "" if mistake.rank is None else f"rank {mistake.rank} in pod {mistake.pod} "
    return Verdict(events.MISTAKE, subject + mistake.finding, 1, mistake=mistake)


def _disproved(evidence: Evidence) -> Verdict | None:
    return _mistaken(evidence.mistake) if evidence.mistake else None


def _succeeded(evidence: Evidence) -> Verdict | None:
    return Verdict(events.SUCCESS, exit_code=0) if evidence.program_code == 0 else None


def _grew(evidence: Evidence) -> Verdict | None:
    if not evidence.newcomers:
        return None
    arrival = "another worker has" if evidence.newcomers == 1 else f"{evidence.newcomers} more workers have"
    # If the ranks cannot start again in place, the job is made again, as after a disruption.
    return Verdict(events.GROWTH, f"{arrival} arrived", termination_message=events.TERMINATED)


def _gpu_is_faulty(evidence: Evidence) -> Verdict | None:
    """The rank that has failed first need not be the one with that GPU."""
    faults = tuple(evidence.gpu_faults[:_MOST_GPU_FAULTS])
    if not faults:
        return None
    suspect = culprit(evidence.findings) if evidence.stalled_at is None else None
    is_in_that_pod = suspect is not None and suspect.host == faults[0].pod
    return Verdict(
        events.HARDWARE,
        faults[0].description,
        _exit_code(evidence, suspect),
        culprit=suspect if is_in_that_pod else Culprit(host=faults[0].pod),
        began_at=evidence.silent_since if evidence.hang or evidence.stalled_at is not None else None,
        gpu_faults=faults,
        nodes={fault.pod: fault.node for fault in faults},
    )


def _hardware_failed(evidence: Evidence) -> Verdict | None:
    if evidence.stalled_at is not None:
        return None
    suspect = culprit(evidence.findings)
    words = suspect.words if suspect else "\n".join(last_output(evidence.findings, Culprit()))
    line = next((line for line in words.split("\n") if re.search(patterns.HARDWARE, line)), None)
    if line is None:
        return None
    reason = f"{_name(suspect)} reported a hardware fault: {line:.200}"
    return Verdict(events.HARDWARE, reason, _exit_code(evidence, suspect), culprit=suspect)


def _stalled(evidence: Evidence) -> Verdict | None:
    if evidence.stalled_at is None:
        return None
    began_at = evidence.stalled_at if evidence.silent_since is None else evidence.silent_since
    reason = f"the job stalled for {evidence.stalled_at - began_at:.0f} s"
    # With stacks at hand, only an exception that was a rank's last output explains more than they do.
    waited_for = culprit_of_wait(evidence.findings, only_last_output=evidence.hang is not None)
    is_only_printed = waited_for is not None and not (waited_for.raised and waited_for.raised.is_uncaught)
    if waited_for and is_only_printed and evidence.hang and evidence.hang.rank not in (None, waited_for.rank):
        waited_for = None
    return Verdict(
        events.STALLED,
        f"{reason}: {evidence.hang.description}" if evidence.hang else reason,
        termination_message=events.STALL,
        culprit=waited_for,
        hang=evidence.hang,
        began_at=began_at,
    )


def _collective_timed_out(evidence: Evidence) -> Verdict | None:
    """The lead takes stacks when the only ranks to fail are those that waited in vain."""
    if evidence.hang is None:
        return None
    return Verdict(
        events.COLLECTIVE_TIMEOUT,
        f"a collective timed out: {evidence.hang.description}",
        _exit_code(evidence, culprit(evidence.findings)),
        hang=evidence.hang,
        began_at=evidence.silent_since,
    )


def _rank_left_early(evidence: Evidence) -> Verdict | None:
    """The only ranks to fail have lost a peer, and a rank had exited with 0 before."""
    findings = evidence.findings
    victim = culprit(findings)
    rank = findings.first_ended
    if rank is None or victim is None or victim.rank is None:
        return None
    loss = next((line for line in victim.words.split("\n") if re.search(patterns.PEER_GONE, line)), None)
    if loss is None:
        return None
    finding = f"ended with exit code 0 while rank {victim.rank} still waited for it ({loss.strip():.200})"
    remedy = "Every rank must make the same collective calls, so none may return early or run out of batches."
    return _mistaken(Mistake(finding, remedy, rank, findings.hosts.get(rank)))


def _program_failed(evidence: Evidence) -> Verdict:
    blamed = culprit(evidence.findings)
    code = _exit_code(evidence, blamed)
    return Verdict(events.EXIT, f"{_name(blamed)} exited with code {code}", code, culprit=blamed)


VERDICT_RULES: Sequence[Callable[[Evidence], Verdict | None]] = (
    _broke_a_limit,
    _interrupted,
    _worker_left_first,
    _started_a_launcher,
    _disproved,
    _succeeded,
    _grew,
    _gpu_is_faulty,
    _hardware_failed,
    _stalled,
    _collective_timed_out,
    _rank_left_early,
    _program_failed,
)


def judge(evidence: Evidence) -> Verdict:
    """The verdict on a run that has ended. Each cause in the list can bring about those after it."""
    return next(filter(None, (rule(evidence) for rule in VERDICT_RULES)))


def _exit_code(evidence: Evidence, blamed: Culprit | None) -> int:
    if blamed and blamed.exit_code:
        return blamed.exit_code
    return evidence.program_code or 1


def _name(blamed: Culprit | None) -> str:
    if blamed is None:
        return "the program"
    subject = "the program" if blamed.rank is None else f"rank {blamed.rank}"
    return f"{subject} in pod {blamed.host}" if blamed.host else subject


def may_be_hardware(verdict: Verdict) -> bool:
    """Whether a faulty GPU could have brought this about."""
    return verdict.cause in (events.EXIT, events.HARDWARE, events.STALLED, events.COLLECTIVE_TIMEOUT)


# Whether the job restarts.

_NAMES_IN_RESTART_ON = {
    events.HARDWARE: "hardware",
    events.STALLED: "stall",
    events.COLLECTIVE_TIMEOUT: "stall",
}


def is_restartable(verdict: Verdict, restart_on: Sequence[str | int]) -> bool:
    """Whether the job restarts after this verdict while restarts are left, in place or as a new attempt."""
    if verdict.cause in (events.DISRUPTION, events.GROWTH):
        return True
    if verdict.cause in (events.MISTAKE, events.LAUNCHER, events.METRIC, events.IDLE, events.VOLUME):
        return False
    return _NAMES_IN_RESTART_ON.get(verdict.cause) in restart_on or verdict.exit_code in restart_on


def is_replaced(departure: Departure, policy: Policy) -> bool:
    """Whether this worker's position will be filled again while the other pods stay."""
    if departure.word == events.WORKER_FENCED:
        return True
    if departure.word == events.WORKER_TERMINATED or departure.has_successor:
        return policy.replaces_evicted
    # A closed connection means that the agent crashed. A new pod would crash too.
    return departure.word == events.WORKER_SILENT and policy.replaces_any


def restarts_in_place(verdict: Verdict, evidence: Evidence, policy: Policy, *, leaves_nodes: bool) -> bool:
    """:param leaves_nodes: some pod must make way for one on another node."""
    interruption = evidence.interruption
    conditions = (
        interruption is None or (interruption.word == events.TERMINATED and policy.replaces_lead),
        policy.has_restart,
        is_restartable(verdict, policy.restart_on),
        all(is_replaced(departure, policy) for departure in evidence.departures),
        policy.replaces_any or not leaves_nodes,
    )
    return all(conditions)
