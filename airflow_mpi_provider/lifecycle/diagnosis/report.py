"""Puts a failure into words."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from airflow_mpi_provider.lifecycle.diagnosis import symptoms
from airflow_mpi_provider.lifecycle.diagnosis.bounds import bounded_report, clip
from airflow_mpi_provider.lifecycle.diagnosis.culprit import (
    SIGKILL,
    Culprit,
    failed_rank,
    first_raised,
    raised_by,
)
from airflow_mpi_provider.lifecycle.diagnosis.endings import signal_behind
from airflow_mpi_provider.lifecycle.diagnosis.tracebacks import find_raised
from airflow_mpi_provider.lifecycle.diagnosis.transcript import Line, Transcript, read_transcript
from airflow_mpi_provider.lifecycle.outcome import Report
from airflow_mpi_provider.lifecycle.snapshot import Container, Event, Pod, Snapshot
from airflow_mpi_provider.lifecycle.verdict import Cause, Verdict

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


@dataclass(frozen=True)
class _Finding:
    headline: str
    culprit: Culprit
    output: Sequence[str] = ()
    advice: Sequence[str | None] = ()


def diagnose(snapshot: Snapshot, verdict: Verdict, output: Output) -> Report:
    """Explain a terminal verdict that is not a success. ``output`` holds the last lines of pods, by name."""
    if verdict.cause is Cause.PROGRAM and (pod := verdict.pod or snapshot.lead):
        finding = _program_failure(snapshot, verdict, pod, read_transcript(output.get(pod.name, ())))
    else:
        hang = _hang(snapshot, verdict, output) if verdict.cause in _HANGS else None
        finding = hang or _cluster_failure(snapshot, verdict, output)
    blamed = finding.culprit.pod
    return bounded_report(
        Report(
            headline=finding.headline,
            rank=finding.culprit.rank,
            pod=blamed.name if blamed else None,
            node=(blamed.node or None) if blamed else None,
            output=tuple(finding.output),
            events=tuple(f"{e.reason} ({e.kind} {e.name}): {e.message}" for e in _events(snapshot, blamed)),
            advice=tuple(dict.fromkeys(filter(None, finding.advice))),
        )
    )


def _program_failure(snapshot: Snapshot, verdict: Verdict, pod: Pod, transcript: Transcript) -> _Finding:
    if starved := _out_of_memory(snapshot, pod, transcript):
        return starved
    container = next((c for c in (*pod.init, *pod.sidecars) if c.name == verdict.container), pod.main)
    launches = container is pod.main and pod.role == snapshot.ref.facts.lead and bool(snapshot.ref.facts.idle)
    if launches and (culprit := failed_rank(snapshot, transcript)):
        subject = f"Rank {culprit.rank}" if culprit.rank is not None else "A rank"
        if culprit.code is None and culprit.signal is None:
            subject += _place(culprit)
            return _explained(subject, replace(culprit, code=container.exit_code), transcript, placed=True)
        return _explained(subject, culprit, transcript)

    code = container.exit_code
    raised = first_raised(find_raised(transcript.lines)) if signal_behind(code) != SIGKILL else None
    culprit = Culprit(pod=pod, code=code, signal=signal_behind(code), raised=raised)
    if not code and not raised:
        return _cluster_failure(snapshot, verdict, {pod.name: _shown(transcript.lines)})
    subject = f"The {pod.role}" if container is pod.main else f"Container {container.name}"
    return _explained(subject, culprit, transcript, container)


def _explained(
    subject: str,
    culprit: Culprit,
    transcript: Transcript,
    container: Container | None = None,
    *,
    placed: bool = False,
) -> _Finding:
    """The headline for a process that ended, with the best reason that its last words give."""
    own = transcript.of(culprit.rank)
    output = _shown(own)
    notes = container.message.splitlines() if container else []
    opening = f"{subject}{'' if placed else _place(culprit)} {_ending(culprit)}"

    if culprit.raised:
        known = symptoms.recognise(symptoms.PROGRAM, culprit.raised.text.splitlines())
        headline = f"{opening}: {clip(culprit.raised.exception, _QUOTE)}"
        if known:
            return _Finding(f"{headline} ({known[0].cause})", culprit, output, [known[0].advice])
        return _Finding(headline, culprit, output)

    if culprit.signal == SIGKILL:
        headline = f"{opening}, most likely for lack of memory{_limit(culprit.pod)}"
        return _Finding(headline, culprit, output, [symptoms.MORE_MEMORY])

    launcher = [line for line in transcript.lines if line.rank is None]
    evidence = [line.text for line in dict.fromkeys((*own[-_EVIDENCE_LINES:], *launcher[-_EVIDENCE_LINES:]))]
    table = (
        (*symptoms.PROGRAM, *symptoms.LAUNCH) if container is None else (*symptoms.LAUNCH, *symptoms.PROGRAM)
    )
    if known := symptoms.recognise(table, evidence + notes):
        symptom, line = known
        return _Finding(
            f"{opening}: {symptom.cause} ({_quote(line)})", culprit, output or notes, [symptom.advice]
        )

    if advice := symptoms.SIGNAL_ADVICE.get(culprit.signal or 0):
        return _Finding(opening, culprit, output, [advice])
    last = _last_words([line.text for line in own if line.rank == culprit.rank] or notes)
    hint = f"its last output was {_quote(last)}" if last else "it gave no reason"
    return _Finding(
        f"{opening}; the cause is unknown, and {hint}", culprit, output or notes, [symptoms.UNKNOWN]
    )


def _out_of_memory(snapshot: Snapshot, failed: Pod, transcript: Transcript) -> _Finding | None:
    """The kernel's word outweighs the launcher's, which sees only a broken connection."""
    for pod in (failed, *(other for other in snapshot.pods if not other.gone)):
        for container in (pod.main, *pod.init):
            if container.reason == "OOMKilled" and container.state == "terminated":
                rank = failed_rank(snapshot, transcript)
                culprit = rank if rank and rank.pod is pod and rank.rank is not None else Culprit(pod=pod)
                subject = f"The {pod.role}" if container is pod.main else f"Container {container.name}"
                subject = subject if culprit.rank is None else f"Rank {culprit.rank}"
                headline = (
                    f"{subject}{_place(culprit)} ran out of memory and was OOMKilled "
                    f"with exit code {container.exit_code}{_limit(pod)}"
                )
                output = _shown(transcript.of(culprit.rank))
                return _Finding(headline, culprit, output, [symptoms.MORE_MEMORY])
    return None


def _hang(snapshot: Snapshot, verdict: Verdict, output: Output) -> _Finding | None:
    """A time limit that passed because one process raised and the others waited for it."""
    speaking = [pod for pod in snapshot.pods if pod.name in output]
    for pod in speaking[:_MOST_PODS_READ]:
        transcript = read_transcript(output[pod.name])
        raised = first_raised(find_raised(transcript.lines))
        if not raised or (verdict.cause is not Cause.STALL_TIMEOUT and raised.afterword):
            continue
        if snapshot.ref.facts.idle:
            culprit = raised_by(snapshot, transcript, raised)
            subject = "A rank" if raised.rank is None else f"Rank {raised.rank}"
        else:
            culprit, subject = Culprit(pod=pod, raised=raised), f"The {pod.role}"
        headline = (
            f"{subject}{_place(culprit)} raised {clip(raised.exception, _QUOTE)}, "
            f"and the job did not end: {verdict.reason}"
        )
        known = symptoms.recognise(symptoms.PROGRAM, raised.text.splitlines())
        advice = [
            known[0].advice if known else None,
            symptoms.ABORT_ON_EXCEPTION if snapshot.ref.facts.idle else None,
        ]
        return _Finding(headline, culprit, _shown(transcript.of(raised.rank)), advice)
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

    speaker = pod if pod and output.get(pod.name) else snapshot.lead
    lines = read_transcript(output.get(speaker.name, ())).lines if speaker else []
    known = symptoms.recognise(symptoms.CLUSTER, [verdict.reason])
    if not known and verdict.started_at is None and verdict.cause not in (Cause.DELETED, Cause.DISRUPTION):
        known = symptoms.recognise(symptoms.CLUSTER, _complaints(snapshot)) or symptoms.recognise(
            symptoms.LAUNCH, [line.text for line in lines[-_EVIDENCE_LINES:]]
        )
        if known:
            headline += f"; {known[0].cause} ({_quote(known[1])})"
    advice = [known[0].advice if known else None, symptoms.CAUSE_ADVICE.get(verdict.cause or Cause.PROGRAM)]
    return _Finding(headline, Culprit(pod=pod), _shown(lines), advice)


_VERBS: dict[Cause | None, str] = {
    Cause.REJECTED: "cannot run",
    Cause.DISRUPTION: "was disrupted",
    Cause.SUSPENSION: "was disrupted",
    Cause.QUEUED_TIMEOUT: "timed out",
    Cause.START_TIMEOUT: "timed out",
    **dict.fromkeys(_HANGS, "timed out"),
}


def _complaints(snapshot: Snapshot) -> list[str]:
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


def _ending(culprit: Culprit) -> str:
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


def _last_words(texts: Sequence[str]) -> str | None:
    """The last line before the launcher's first banner."""
    spoken = []
    for text in texts[-_EVIDENCE_LINES:]:
        if text.startswith(("-" * 40, "=" * 40)):
            break
        spoken.append(text)
    return spoken[-1] if spoken else None


def _shown(lines: Iterable[Line]) -> list[str]:
    """Lines for the report. Tags stay where several speakers would otherwise be confused."""
    last = list(lines)[-_EVIDENCE_LINES:]
    mixed = len({line.rank for line in last}) > 1
    return [f"[{line.rank}] {line.text}" if mixed and line.rank is not None else line.text for line in last]
