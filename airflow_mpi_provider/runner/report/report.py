"""Puts a failure into words."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from airflow_mpi_provider.agent import culprits, units
from airflow_mpi_provider.agent.events import Culprit
from airflow_mpi_provider.agent.output.findings import read_findings
from airflow_mpi_provider.agent.output.rank_output import Line, split_by_rank
from airflow_mpi_provider.job.stored.status import Cause, FailureReport
from airflow_mpi_provider.kubernetes.states.snapshot import (
    Container,
    Event,
    Pod,
    Snapshot,
    Verdict,
    exceeds_own_limit,
)
from airflow_mpi_provider.runner.report import known_errors
from airflow_mpi_provider.runner.report.bounds import bounded_report, clip
from airflow_mpi_provider.runner.report.culprit import (
    Account,
    Output,
    account_of,
    first_of_pods,
    logged,
    own_failure,
    pod_at,
    with_blamed_pods,
)

# Linux's numbers, whatever system Airflow runs on.
_SIGNALS = {
    1: "HUP",
    2: "INT",
    4: "ILL",
    6: "ABRT",
    7: "BUS",
    8: "FPE",
    9: "KILL",
    11: "SEGV",
    13: "PIPE",
    15: "TERM",
}
_CRASHES = (4, 7, 8, 11)
"""The signals by which native code dies of its own fault, whatever it has printed before."""
_HANGS = (Cause.STALL_TIMEOUT, Cause.RUN_TIMEOUT, Cause.DEADLINE)
_EVIDENCE_LINES = 60
_QUOTE = 300
_MOST_PODS_READ = 20


@dataclass(frozen=True)
class _Ended:
    """A job that has not succeeded."""

    snapshot: Snapshot
    verdict: Verdict
    output: Output

    @property
    def pod(self) -> Pod | None:
        """The pod that failed, as far as the cluster knows."""
        blamed = self.verdict.pod
        lead = self.snapshot.lead
        return lead if blamed is None or (lead and blamed.uid == lead.uid) else blamed


@dataclass(frozen=True)
class _Finding:
    headline: str
    pod: Pod | None = None
    culprit: Culprit = field(default_factory=Culprit)
    output: Sequence[str] = ()
    advice: Sequence[str | None] = ()
    stacks: Sequence[str] = ()
    is_hardware: bool = False


def diagnose(snapshot: Snapshot, verdict: Verdict, output: Output) -> FailureReport:
    """Explain a terminal verdict that is not a success."""
    snapshot = with_blamed_pods(snapshot)
    ended = _Ended(snapshot, verdict, output)
    rules: Sequence[_Rule] = ()
    if verdict.cause in _HANGS:
        rules = _RULES_AFTER_A_TIME_LIMIT
    elif verdict.cause in (Cause.METRIC, Cause.IDLE_TIMEOUT):
        rules = (_a_limit_was_broken,)
    elif verdict.cause is Cause.PROGRAM and not (
        ended.pod and exceeds_own_limit(ended.pod.reason, ended.pod.message)
    ):
        rules = _RULES_AFTER_A_FAILURE
    finding = next(filter(None, (rule(ended) for rule in rules)), None) or _cluster_failure(ended)
    blamed = finding.pod
    report = FailureReport(
        headline=finding.headline,
        rank=finding.culprit.rank,
        pod=blamed.name if blamed else None,
        node=(blamed.node or None) if blamed else None,
        output=tuple(finding.output),
        events=tuple(f"{e.reason} ({e.kind} {e.name}): {e.message}" for e in _events(snapshot, blamed)),
        advice=tuple(dict.fromkeys(filter(None, finding.advice))),
        stacks=tuple(finding.stacks),
        exit_code=finding.culprit.exit_code,
        hardware=finding.is_hardware,
    )
    return bounded_report(report)


def _raised_and_did_not_end(ended: _Ended) -> _Finding | None:
    """A time limit has passed because one process raised and the others waited for it."""
    snapshot = ended.snapshot
    pods = [pod for pod in snapshot.pods if pod.name in ended.output][:_MOST_PODS_READ]
    is_judged = bool(snapshot.agent and snapshot.agent.verdict and snapshot.lead)
    if is_judged and snapshot.lead:
        pods = [snapshot.lead]
    for pod in pods:
        account = account_of(snapshot, pod, ended.output, has_timed_out=True)
        culprit = account.culprit
        if not is_judged:
            only_last = ended.verdict.cause is not Cause.STALL_TIMEOUT or account.hang is not None
            culprit = culprits.culprit_of_wait(read_findings(account.output), only_last_output=only_last)
        if culprit is None or culprit.raised is None:
            continue
        blamed = pod_at(snapshot, culprit.host) if is_judged or snapshot.roles.hosting else pod
        subject = "A rank" if snapshot.roles.hosting and culprit.rank is None else _subject(culprit, blamed)
        headline = (
            f"{subject}{_place(blamed, culprit.host)} raised {clip(culprit.raised.exception, _QUOTE)}, "
            f"and the job did not end: {ended.verdict.reason}"
        )
        known = known_errors.match_known(known_errors.PROGRAM, culprit.raised.text.splitlines())
        advice = [known[0].advice if known else None]
        if snapshot.roles.hosting:
            advice.append(known_errors.ABORT_ON_EXCEPTION)
        return _Finding(headline, blamed, culprit, _shown(account.output.of(culprit.rank)), advice)
    return None


def _stacks_were_taken(ended: _Ended) -> _Finding | None:
    """A hang, as the agent has judged it from the ranks' stacks."""
    snapshot = ended.snapshot
    has_timed_out = ended.verdict.cause in _HANGS
    if not has_timed_out and ended.pod is not snapshot.lead:
        return None
    account = account_of(snapshot, snapshot.lead, ended.output, has_timed_out=True)
    hang = account.hang
    if hang is None:
        return None
    pod = next((pod for pod in snapshot.pods if pod.name == hang.pod), None)
    end = f"the job timed out: {ended.verdict.reason}" if has_timed_out else "a collective timed out"
    headline = f"{end[0].upper()}{end[1:]}; {hang.finding}"
    if hang.rank is not None:
        headline = f"Rank {hang.rank}{_place(pod, hang.pod)} {hang.finding}; {end}"
    lines = [line for line in account.output.of(hang.rank) if not line.text.startswith("airflow-mpi: ")]
    own = [line for line in lines if hang.rank in (None, line.rank)]
    advice = known_errors.SAME_COLLECTIVES
    if hang.is_at_rendezvous:
        advice = known_errors.RENDEZVOUS
    elif ended.verdict.cause is Cause.STALL_TIMEOUT:
        advice = known_errors.CAUSE_ADVICE[Cause.STALL_TIMEOUT]
    return _Finding(headline, pod, Culprit(hang.rank), _shown(own), [advice], hang.stacks)


def _a_limit_was_broken(ended: _Ended) -> _Finding:
    snapshot = ended.snapshot
    account = account_of(snapshot, snapshot.lead, ended.output, has_timed_out=True)
    culprit = account.culprit or Culprit()
    pod = pod_at(snapshot, culprit.host) if culprit.host else None
    headline = f"Job {snapshot.ref.name} was stopped: {clip(ended.verdict.reason, 2 * _QUOTE)}"
    if pod or culprit.rank is not None:
        headline += f", as {_subject(culprit, pod).lower()}{_place(pod, culprit.host)} reported"
    advice = known_errors.CAUSE_ADVICE[ended.verdict.cause or Cause.METRIC]
    return _Finding(headline, pod, culprit, _shown(account.output.of(culprit.rank)), [advice])


def _a_gpu_is_faulty(ended: _Ended) -> _Finding | None:
    snapshot = ended.snapshot
    told = snapshot.agent.verdict if snapshot.agent and ended.pod is snapshot.lead else None
    if told is None or not told.gpu_faults:
        return None
    first, *others = told.gpu_faults
    headline = f"P{first.description[1:]}"
    if others:
        headline += f"; so have {', '.join(each.pod for each in others)}"
    culprit = replace(told.culprit or Culprit(), code=told.exit_code)
    output = _shown(split_by_rank(told.output).lines)
    advice = [known_errors.FAULTY_GPU.advice]
    return _Finding(headline, pod_at(snapshot, first.pod), culprit, output, advice, is_hardware=True)


def _ranks_did_not_work_together(ended: _Ended) -> _Finding | None:
    """The remedy is part of the headline, since no output of the program's hints at it."""
    snapshot = ended.snapshot
    if ended.pod is not snapshot.lead:
        return None
    account = account_of(snapshot, snapshot.lead, ended.output, has_timed_out=True)
    mistake = account.mistake
    if mistake is None:
        return None
    pod = next((pod for pod in snapshot.pods if pod.name == mistake.pod), None)
    finding = f"{mistake.finding[0].upper()}{mistake.finding[1:]}"
    if mistake.rank is not None:
        finding = f"Rank {mistake.rank}{_place(pod, mistake.pod)} {mistake.finding}"
    own = [line for line in account.output.lines if mistake.rank in (None, line.rank)]
    return _Finding(f"{finding}. {mistake.remedy}", pod, Culprit(mistake.rank), _shown(own))


def _one_of_the_pods_failed(ended: _Ended) -> _Finding | None:
    """Without a lead that saw them all, the pods' own ends are compared."""
    snapshot = ended.snapshot
    is_judged = snapshot.agent and snapshot.agent.verdict and ended.pod is snapshot.lead
    if snapshot.roles.hosting or ended.verdict.container or is_judged:
        return None
    first = first_of_pods(snapshot, ended.output)
    if first is None:
        return None
    pod, account = first
    culprit = account.culprit
    if culprit is None or (culprit.rank is None and pod is ended.pod):
        return None
    return _out_of_memory(snapshot, pod, account) or _explained(_subject(culprit, pod), pod, culprit, account)


def _the_pod_failed(ended: _Ended) -> _Finding | None:
    snapshot = ended.snapshot
    pod = ended.pod
    if pod is None:
        return None
    account = account_of(snapshot, pod, ended.output)
    if finding := _out_of_memory(snapshot, pod, account):
        return finding
    container = next((c for c in (*pod.init, *pod.sidecars) if c.name == ended.verdict.container), pod.main)
    is_lead = container is pod.main and pod.role == snapshot.roles.lead
    if account.culprit and is_lead and (snapshot.roles.hosting or snapshot.agent):
        return _below_the_lead(snapshot, account, account.culprit, container.exit_code)
    culprit = own_failure(pod, container.exit_code, account.output)
    if not culprit.code and not culprit.raised:
        return None
    subject = f"The {pod.role}" if container is pod.main else f"Container {container.name}"
    return _explained(subject, pod, culprit, account, container)


def _below_the_lead(snapshot: Snapshot, account: Account, culprit: Culprit, code: int | None) -> _Finding:
    blamed = pod_at(snapshot, culprit.host)
    is_pods_own_program = blamed is not None and culprit.host == blamed.name
    subject = "A rank" if culprit.rank is None and not is_pods_own_program else _subject(culprit, blamed)
    if culprit.exit_code is None:
        culprit = replace(culprit, code=code)
    return _explained(subject, blamed, culprit, account)


_Rule = Callable[[_Ended], _Finding | None]
_RULES_AFTER_A_TIME_LIMIT: tuple[_Rule, ...] = (_raised_and_did_not_end, _stacks_were_taken)
_RULES_AFTER_A_FAILURE: tuple[_Rule, ...] = (
    _a_gpu_is_faulty,
    _ranks_did_not_work_together,
    _stacks_were_taken,
    _one_of_the_pods_failed,
    _the_pod_failed,
)


def _explained(
    subject: str, pod: Pod | None, culprit: Culprit, account: Account, container: Container | None = None
) -> _Finding:
    """The headline for a process that has ended, with the best reason that its last output gives.

    :param container: is given if the process is that container's own.
    """
    own = account.output.of(culprit.rank, culprit.host)
    notes = container.message.splitlines() if container else []
    reason, advice = _reason(pod, culprit, account, notes, is_container=container is not None)
    headline = f"{subject}{_place(pod, culprit.host)} {_how_it_ended(culprit)}{reason}"
    return _Finding(headline, pod, culprit, _shown(own) or notes, [advice], is_hardware=account.is_hardware)


def _reason(
    pod: Pod | None, culprit: Culprit, account: Account, notes: list[str], *, is_container: bool
) -> tuple[str, str | None]:
    """The end of the headline, and the advice that goes with it."""
    if raised := culprit.raised:
        quoted = clip(raised.chain, _QUOTE if raised.chain == raised.exception else 2 * _QUOTE)
        known = known_errors.match_known(known_errors.PROGRAM, raised.text.splitlines())
        return (f": {quoted} ({known[0].cause})", known[0].advice) if known else (f": {quoted}", None)
    held = _held(pod, culprit, account)
    if culprit.signal == culprits.SIGKILL and pod and pod.memory_limit:
        return f", most likely for lack of memory{_limit(pod, held)}", known_errors.MORE_MEMORY
    if culprit.signal == culprits.SIGKILL and pod and not pod.uid:
        return f", most likely for lack of memory{_after(held)}", known_errors.MORE_MEMORY
    if culprit.signal == culprits.SIGKILL:
        reason = "; the pod has no memory limit and was not OOMKilled, so the sender is not known"
        return reason + _after(held), known_errors.KILLED_WITHOUT_LIMIT

    if known := _known_in_last_output(culprit, account, notes, is_container=is_container):
        error, line = known
        return f": {error.cause} ({_quote(line)})", error.advice
    if advice := known_errors.SIGNAL_ADVICE.get(culprit.signal or 0):
        return "", advice
    own = account.output.of(culprit.rank, culprit.host)
    last = _last_line([line.text for line in own if line.rank == culprit.rank] or notes)
    hint = f"its last output was {_quote(last)}" if last else "it gave no reason"
    return f"; the cause is unknown, and {hint}", known_errors.UNKNOWN


def _known_in_last_output(
    culprit: Culprit, account: Account, notes: list[str], *, is_container: bool
) -> tuple[known_errors.KnownError, str] | None:
    """The culprit's own last output counts, and what its launcher says of a failure to start it."""
    own = [*culprit.last_output, *notes]
    if culprit.signal in _CRASHES:
        return known_errors.match_known(known_errors.NATIVE, own)
    launcher = [line.text for line in account.output.lines if line.rank is None][-_EVIDENCE_LINES:]
    of_program = known_errors.match_known(known_errors.PROGRAM, own)
    of_launch = known_errors.match_known(known_errors.LAUNCH, own + launcher)
    return (of_launch or of_program) if is_container else (of_program or of_launch)


def _out_of_memory(snapshot: Snapshot, failed: Pod, account: Account) -> _Finding | None:
    """The kernel's word outweighs the launcher's, which sees only a broken connection."""
    for pod in (failed, *(other for other in snapshot.pods if not other.gone)):
        for container in (pod.main, *pod.init):
            if container.reason != "OOMKilled" or container.state != "terminated":
                continue
            culprit = account.culprit or Culprit()
            if culprit.rank is None or pod_at(snapshot, culprit.host) is not pod:
                culprit = Culprit()
            is_container = culprit.rank is None and container is not pod.main
            subject = f"Container {container.name}" if is_container else _subject(culprit, pod)
            headline = (
                f"{subject}{_place(pod, None)} ran out of memory and was OOMKilled "
                f"with exit code {container.exit_code}{_limit(pod, _held(pod, culprit, account))}"
            )
            output = _shown(account.output.of(culprit.rank))
            return _Finding(headline, pod, culprit, output, [known_errors.MORE_MEMORY])
    return None


def _cluster_failure(ended: _Ended) -> _Finding:
    """The verdict knows what has happened. This adds where, and what the cluster or the launcher has said."""
    snapshot = ended.snapshot
    verdict = ended.verdict
    pod = verdict.pod
    headline = f"Job {snapshot.ref.name} {_VERBS.get(verdict.cause, 'failed')}: "
    headline += clip(verdict.reason.rstrip(". "), 2 * _QUOTE) or "the cause is unknown"
    if pod and pod.name not in headline:
        headline += f" (pod {pod.name}{f' on node {pod.node}' if pod.node else ''})"
    elif pod and pod.node and f"node {pod.node}" not in headline:
        headline += f" (node {pod.node})"

    source = pod if pod and ended.output.get(pod.name) else snapshot.lead
    lines = logged(snapshot, source, ended.output)[0].lines
    known = known_errors.match_known(known_errors.CLUSTER, [verdict.reason])
    if not known and verdict.started_at is None and verdict.cause not in _NOT_ABOUT_THE_START:
        known = known_errors.match_known(known_errors.CLUSTER, _pending_messages(snapshot))
        if not known:
            known = known_errors.match_known(
                known_errors.LAUNCH, [line.text for line in lines[-_EVIDENCE_LINES:]]
            )
        if known:
            headline += f"; {known[0].cause} ({_quote(known[1])})"
    advice = [
        known[0].advice if known else None,
        known_errors.CAUSE_ADVICE.get(verdict.cause or Cause.PROGRAM),
    ]
    return _Finding(headline, pod, output=_shown(lines), advice=advice)


_NOT_ABOUT_THE_START = (Cause.DELETED, Cause.DISRUPTION, Cause.PAUSE, Cause.CAPACITY)
_VERBS: dict[Cause | None, str] = {
    Cause.REJECTED: "cannot run",
    Cause.DISRUPTION: "was disrupted",
    Cause.SUSPENSION: "was disrupted",
    Cause.PAUSE: "was resumed",
    Cause.CAPACITY: "found no capacity",
    Cause.QUEUED_TIMEOUT: "timed out",
    Cause.START_TIMEOUT: "timed out",
    **dict.fromkeys(_HANGS, "timed out"),
}


def _pending_messages(snapshot: Snapshot) -> list[str]:
    """Why pods are not running: first what holds now, then the events."""
    waiting = [
        c for pod in snapshot.pods for c in (*pod.init, pod.main) if c.state == "waiting" and c.message
    ]
    said = [
        *(f"{container.reason}: {container.message}" for container in waiting),
        *(pod.unscheduled.message for pod in snapshot.pods if pod.unscheduled),
        *(event.message for event in _events(snapshot, None)),
    ]
    return [" ".join(text.split()) for text in list(dict.fromkeys(said))[:_EVIDENCE_LINES]]


def _events(snapshot: Snapshot, blamed: Pod | None) -> list[Event]:
    """One of each kind of warning: those about the pod at fault first, then the newest."""
    name = blamed.name if blamed else None
    distinct: dict[tuple[str, str], Event] = {}
    for event in sorted(snapshot.events, key=lambda event: (event.name != name, -event.at)):
        distinct.setdefault((event.reason, event.message.replace(event.name, "")), event)
    return list(distinct.values())


def _subject(culprit: Culprit, pod: Pod | None) -> str:
    if culprit.rank is not None:
        return f"Rank {culprit.rank}"
    return f"The {pod.role}" if pod else "A rank"


def _place(pod: Pod | None, host: str | None) -> str:
    if pod and pod.node:
        return f" in pod {pod.name} on node {pod.node}"
    if pod:
        return f" in pod {pod.name}"
    return f" on host {host}" if host else ""


def _how_it_ended(culprit: Culprit) -> str:
    if culprit.signal is None:
        return "failed" if culprit.code is None else f"failed with exit code {culprit.code}"
    name = [f"SIG{_SIGNALS[culprit.signal]}"] if culprit.signal in _SIGNALS else []
    details = ", ".join((*name, f"exit code {128 + culprit.signal}"))
    return f"was killed by signal {culprit.signal} ({details})"


def _limit(pod: Pod, held: str) -> str:
    limit = f"the pod's memory limit is {pod.memory_limit}" if pod.memory_limit else "no memory limit is set"
    return f": {held}; {limit}" if held else f": {limit}"


def _after(clause: str) -> str:
    return f"; {clause}" if clause else ""


def _held(pod: Pod | None, culprit: Culprit, account: Account) -> str:
    """A clause with the memory that the agent has measured, if it has."""
    of_pod = account.memory_peaks.get(pod.name) if pod else None
    parts = []
    if culprit.memory_bytes:
        parts.append(f"the rank had held {units.size(culprit.memory_bytes)}")
    if of_pod:
        parts.append(f"the pod had held up to {units.size(of_pod)}")
    return ", and ".join(parts)


def _quote(line: str) -> str:
    return f'"{clip(line.strip(), _QUOTE)}"'


def _last_line(texts: Sequence[str]) -> str | None:
    """The last line before the launcher's first banner."""
    before_banner = []
    for text in texts[-_EVIDENCE_LINES:]:
        if text.startswith(("-" * 40, "=" * 40)):
            break
        before_banner.append(text)
    return before_banner[-1] if before_banner else None


def _shown(lines: Iterable[Line]) -> list[str]:
    """Lines for the report. Tags stay where several ranks would otherwise be confused."""
    last = list(lines)[-_EVIDENCE_LINES:]
    mixed = len({line.rank for line in last}) > 1
    return [f"[{line.rank}] {line.text}" if mixed and line.rank is not None else line.text for line in last]
