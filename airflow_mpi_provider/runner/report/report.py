"""Puts a failure into words, few enough for an annotation, a trigger event and XCom."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from pydantic import ValidationError

from airflow_mpi_provider.job.stored.status import Cause, FailureReport
from airflow_mpi_provider.job.stored.tracking import Stored
from airflow_mpi_provider.kubernetes.states.snapshot import (
    Container,
    Event,
    Pod,
    Snapshot,
    Verdict,
    exceeds_own_limit,
)
from airflow_mpi_provider.runner.report import known_errors
from airflow_mpi_provider.runner.report.culprit import (
    SIGKILL,
    Culprit,
    failed_rank,
    first_exception,
    first_of_pods,
    raised_by,
)
from airflow_mpi_provider.runner.report.rank_exits import signal_of
from airflow_mpi_provider.runner.report.rank_output import Line, RankOutput, split_by_rank
from airflow_mpi_provider.runner.report.tracebacks import find_exceptions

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
_HANGS = (Cause.STALL_TIMEOUT, Cause.RUN_TIMEOUT, Cause.DEADLINE)
_EVIDENCE_LINES = 60
_QUOTE = 300
_MOST_PODS_READ = 20

Output = Mapping[str, Sequence[str]]
# In bytes of JSON with everything but ASCII escaped, which is the largest form that a report takes.
_HEADLINE = 1400
_LINE = 400
_OUTPUT = 6500
_EVENTS = 2400
_STACKS = 6500


class _Hang(Stored):
    rank: int | None
    pod: str | None
    finding: str
    stacks: list[str]


@dataclass(frozen=True)
class _Finding:
    headline: str
    culprit: Culprit
    output: Sequence[str] = ()
    advice: Sequence[str | None] = ()
    stacks: Sequence[str] = ()


def diagnose(snapshot: Snapshot, verdict: Verdict, output: Output) -> FailureReport:
    """Explain a terminal verdict that is not a success. ``output`` holds the last lines of pods, by name."""
    finding = _finding(snapshot, verdict, output)
    blamed = finding.culprit.pod
    return bounded_report(
        FailureReport(
            headline=finding.headline,
            rank=finding.culprit.rank,
            pod=blamed.name if blamed else None,
            node=(blamed.node or None) if blamed else None,
            output=tuple(finding.output),
            events=tuple(f"{e.reason} ({e.kind} {e.name}): {e.message}" for e in _events(snapshot, blamed)),
            advice=tuple(dict.fromkeys(filter(None, finding.advice))),
            stacks=tuple(finding.stacks),
            exit_code=finding.culprit.code or (finding.culprit.signal and 128 + finding.culprit.signal),
            hardware=known_errors.FAULTY_GPU.advice in finding.advice,
        )
    )


def _finding(snapshot: Snapshot, verdict: Verdict, output: Output) -> _Finding:
    pod = verdict.pod or snapshot.lead
    if verdict.cause in _HANGS:
        return (
            _hang(snapshot, verdict, output)
            or _stacks(snapshot, verdict, output)
            or _cluster_failure(snapshot, verdict, output)
        )
    if verdict.cause is not Cause.PROGRAM or (pod and exceeds_own_limit(pod.reason, pod.message)):
        return _cluster_failure(snapshot, verdict, output)
    if pod is snapshot.lead and (hang := _stacks(snapshot, verdict, output)):
        return hang
    if not snapshot.roles.hosting and verdict.container is None:
        outputs = {name: split_by_rank(lines) for name, lines in output.items()}
        first = first_of_pods(snapshot, outputs)
        if first and first.pod and (first.rank is not None or first.pod is not pod):
            subject = f"The {first.pod.role}" if first.rank is None else f"Rank {first.rank}"
            own = outputs[first.pod.name]
            return _out_of_memory(snapshot, first.pod, own) or _explained(subject, first, own)
    if pod is None:
        return _cluster_failure(snapshot, verdict, output)
    return _program_failure(snapshot, verdict, pod, split_by_rank(output.get(pod.name, ())))


def _stacks(snapshot: Snapshot, verdict: Verdict, output: Output) -> _Finding | None:
    """A hang, as the agent has judged it from the ranks' stacks."""
    rank_output = split_by_rank(output.get(snapshot.lead.name, ()) if snapshot.lead else ())
    told = next((line.text for line in reversed(rank_output.controls) if line.text.startswith("hang ")), "")
    try:
        hang = _Hang.model_validate_json(told.removeprefix("hang "))
    except ValidationError:
        return None
    culprit = Culprit(hang.rank, next((pod for pod in snapshot.pods if pod.name == hang.pod), None), hang.pod)
    stalled = verdict.cause in _HANGS
    ended = f"the job timed out: {verdict.reason}" if stalled else "a collective timed out"
    headline = f"{ended[0].upper()}{ended[1:]}; {hang.finding}"
    if hang.rank is not None:
        headline = f"Rank {hang.rank}{_place(culprit)} {hang.finding}; {ended}"
    lines = [line for line in rank_output.of(hang.rank) if not line.text.startswith("airflow-mpi: ")]
    own = [line for line in lines if hang.rank in (None, line.rank)]
    advice = [known_errors.CAUSE_ADVICE[Cause.STALL_TIMEOUT] if stalled else known_errors.SAME_COLLECTIVES]
    return _Finding(headline, culprit, _shown(own), advice, hang.stacks)


def _program_failure(snapshot: Snapshot, verdict: Verdict, pod: Pod, rank_output: RankOutput) -> _Finding:
    if oom_killed := _out_of_memory(snapshot, pod, rank_output):
        return oom_killed
    container = next((c for c in (*pod.init, *pod.sidecars) if c.name == verdict.container), pod.main)
    launches = container is pod.main and pod.role == snapshot.roles.lead and bool(snapshot.roles.hosting)
    if launches and (culprit := failed_rank(snapshot, rank_output)):
        subject = f"Rank {culprit.rank}" if culprit.rank is not None else "A rank"
        if culprit.code is None and culprit.signal is None:
            subject += _place(culprit)
            return _explained(subject, replace(culprit, code=container.exit_code), rank_output, placed=True)
        return _explained(subject, culprit, rank_output)

    code = container.exit_code
    raised = first_exception(find_exceptions(rank_output.lines)) if signal_of(code) != SIGKILL else None
    culprit = Culprit(pod=pod, code=code, signal=signal_of(code), raised=raised)
    if not code and not raised:
        return _cluster_failure(snapshot, verdict, {pod.name: _shown(rank_output.lines)})
    subject = f"The {pod.role}" if container is pod.main else f"Container {container.name}"
    return _explained(subject, culprit, rank_output, container)


def _explained(
    subject: str,
    culprit: Culprit,
    rank_output: RankOutput,
    container: Container | None = None,
    *,
    placed: bool = False,
) -> _Finding:
    """The headline for a process that ended, with the best reason that its last output give."""
    own = rank_output.of(culprit.rank, culprit.host)
    output = _shown(own)
    notes = container.message.splitlines() if container else []
    opening = f"{subject}{'' if placed else _place(culprit)} {_how_it_ended(culprit)}"

    if culprit.raised:
        known = known_errors.match_known(known_errors.PROGRAM, culprit.raised.text.splitlines())
        exception = culprit.raised.chain
        headline = (
            f"{opening}: {clip(exception, _QUOTE * (1 if exception == culprit.raised.exception else 2))}"
        )
        if known:
            return _Finding(f"{headline} ({known[0].cause})", culprit, output, [known[0].advice])
        return _Finding(headline, culprit, output)

    if culprit.signal == SIGKILL and not (culprit.pod and culprit.pod.memory_limit):
        headline = f"{opening}; the pod has no memory limit and was not OOMKilled, so the sender is not known"
        return _Finding(headline, culprit, output, [known_errors.KILLED_WITHOUT_LIMIT])
    if culprit.signal == SIGKILL:
        headline = f"{opening}, most likely for lack of memory{_limit(culprit.pod)}"
        return _Finding(headline, culprit, output, [known_errors.MORE_MEMORY])

    launcher = [line for line in rank_output.lines if line.rank is None]
    evidence = [line.text for line in dict.fromkeys((*own[-_EVIDENCE_LINES:], *launcher[-_EVIDENCE_LINES:]))]
    table = (
        (*known_errors.PROGRAM, *known_errors.LAUNCH)
        if container is None
        else (*known_errors.LAUNCH, *known_errors.PROGRAM)
    )
    if known := known_errors.match_known(table, evidence + notes):
        error, line = known
        return _Finding(
            f"{opening}: {error.cause} ({_quote(line)})", culprit, output or notes, [error.advice]
        )

    if advice := known_errors.SIGNAL_ADVICE.get(culprit.signal or 0):
        return _Finding(opening, culprit, output, [advice])
    last = _last_line([line.text for line in own if line.rank == culprit.rank] or notes)
    hint = f"its last output was {_quote(last)}" if last else "it gave no reason"
    return _Finding(
        f"{opening}; the cause is unknown, and {hint}", culprit, output or notes, [known_errors.UNKNOWN]
    )


def _out_of_memory(snapshot: Snapshot, failed: Pod, rank_output: RankOutput) -> _Finding | None:
    """The kernel's word outweighs the launcher's, which sees only a broken connection."""
    for pod in (failed, *(other for other in snapshot.pods if not other.gone)):
        for container in (pod.main, *pod.init):
            if container.reason == "OOMKilled" and container.state == "terminated":
                rank = failed_rank(snapshot, rank_output)
                culprit = rank if rank and rank.pod is pod and rank.rank is not None else Culprit(pod=pod)
                subject = f"The {pod.role}" if container is pod.main else f"Container {container.name}"
                subject = subject if culprit.rank is None else f"Rank {culprit.rank}"
                headline = (
                    f"{subject}{_place(culprit)} ran out of memory and was OOMKilled "
                    f"with exit code {container.exit_code}{_limit(pod)}"
                )
                output = _shown(rank_output.of(culprit.rank))
                return _Finding(headline, culprit, output, [known_errors.MORE_MEMORY])
    return None


def _hang(snapshot: Snapshot, verdict: Verdict, output: Output) -> _Finding | None:
    """A time limit that passed because one process raised and the others waited for it."""
    with_output = [pod for pod in snapshot.pods if pod.name in output]
    for pod in with_output[:_MOST_PODS_READ]:
        rank_output = split_by_rank(output[pod.name])
        raised = first_exception(find_exceptions(rank_output.lines))
        # With stacks at hand, only an exception that was a rank's last word explains more than they do.
        last_word = verdict.cause is not Cause.STALL_TIMEOUT or any(
            line.text.startswith("hang ") for line in rank_output.controls
        )
        if not raised or (last_word and raised.followed_by_output):
            continue
        if snapshot.roles.hosting:
            culprit = raised_by(snapshot, rank_output, raised)
            subject = "A rank" if raised.rank is None else f"Rank {raised.rank}"
        else:
            culprit, subject = Culprit(pod=pod, raised=raised), f"The {pod.role}"
        headline = (
            f"{subject}{_place(culprit)} raised {clip(raised.exception, _QUOTE)}, "
            f"and the job did not end: {verdict.reason}"
        )
        known = known_errors.match_known(known_errors.PROGRAM, raised.text.splitlines())
        advice = [
            known[0].advice if known else None,
            known_errors.ABORT_ON_EXCEPTION if snapshot.roles.hosting else None,
        ]
        return _Finding(headline, culprit, _shown(rank_output.of(raised.rank)), advice)
    return None


def _cluster_failure(snapshot: Snapshot, verdict: Verdict, output: Output) -> _Finding:
    """The verdict knows what happened; add where, and what the cluster or the launcher said about it."""
    pod = verdict.pod
    headline = f"Job {snapshot.ref.name} {_VERBS.get(verdict.cause, 'failed')}: "
    headline += clip(verdict.reason.rstrip(". "), 2 * _QUOTE) or "the cause is unknown"
    if pod and pod.name not in headline:
        headline += f" (pod {pod.name}{f' on node {pod.node}' if pod.node else ''})"
    elif pod and pod.node and f"node {pod.node}" not in headline:
        headline += f" (node {pod.node})"

    source = pod if pod and output.get(pod.name) else snapshot.lead
    lines = split_by_rank(output.get(source.name, ())).lines if source else []
    known = known_errors.match_known(known_errors.CLUSTER, [verdict.reason])
    if not known and verdict.started_at is None and verdict.cause not in (Cause.DELETED, Cause.DISRUPTION):
        known = known_errors.match_known(
            known_errors.CLUSTER, _pending_messages(snapshot)
        ) or known_errors.match_known(known_errors.LAUNCH, [line.text for line in lines[-_EVIDENCE_LINES:]])
        if known:
            headline += f"; {known[0].cause} ({_quote(known[1])})"
    advice = [
        known[0].advice if known else None,
        known_errors.CAUSE_ADVICE.get(verdict.cause or Cause.PROGRAM),
    ]
    return _Finding(headline, Culprit(pod=pod), _shown(lines), advice)


_VERBS: dict[Cause | None, str] = {
    Cause.REJECTED: "cannot run",
    Cause.DISRUPTION: "was disrupted",
    Cause.SUSPENSION: "was disrupted",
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


def _place(culprit: Culprit) -> str:
    if pod := culprit.pod:
        return f" in pod {pod.name}" + (f" on node {pod.node}" if pod.node else "")
    return f" on host {culprit.host}" if culprit.host else ""


def _how_it_ended(culprit: Culprit) -> str:
    if culprit.signal is None:
        return "failed" if culprit.code is None else f"failed with exit code {culprit.code}"
    name = [f"SIG{_SIGNALS[culprit.signal]}"] if culprit.signal in _SIGNALS else []
    details = ", ".join((*name, f"exit code {128 + culprit.signal}"))
    return f"was killed by signal {culprit.signal} ({details})"


def _limit(pod: Pod | None) -> str:
    if pod is None:
        return ""
    return (
        f": the pod's memory limit is {pod.memory_limit}" if pod.memory_limit else ": no memory limit is set"
    )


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


def clip(text: str, size: int) -> str:
    """``text`` as one printable line that takes at most ``size`` bytes of JSON."""
    line = "".join(c if c.isprintable() else " " for c in text[: size + 1])
    if len(json.dumps(line)) <= size:
        return line
    while (excess := len(json.dumps(f"{line}…")) - size) > 0:
        # No character takes more than 12 bytes.
        line = line[: -max(1, excess // 12)]
    return f"{line}…"


def bounded_report(report: FailureReport) -> FailureReport:
    """Keeps the last lines of output and the first events."""
    return report.model_copy(
        update={
            "headline": clip(report.headline, _HEADLINE),
            "output": _fitting(reversed(report.output), _OUTPUT)[::-1],
            "stacks": _fitting(report.stacks, _STACKS),
            "events": _fitting(report.events, _EVENTS),
        }
    )


def _fitting(lines: Iterable[str], room: int) -> tuple[str, ...]:
    kept = []
    for line in lines:
        clipped = clip(line, _LINE)
        room -= len(json.dumps(clipped)) + 2
        if room < 0:
            break
        kept.append(clipped)
    return tuple(kept)
