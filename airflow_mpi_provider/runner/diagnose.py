"""Gathering what a failure report is made from."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import TypeVar, cast

from airflow_mpi_provider.agent.events import AgentState
from airflow_mpi_provider.agent.output.lines import CONTROL
from airflow_mpi_provider.agent.output.mpirun_tags import LineJoiner
from airflow_mpi_provider.agent.output.tracebacks import last_exception
from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.job.backend_values import LogGoneError, LogQuery
from airflow_mpi_provider.job.stored.status import FailureReport
from airflow_mpi_provider.kubernetes.states.nodes import silent_nodes
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot, Verdict
from airflow_mpi_provider.runner.logs.lines import Line, LogLines
from airflow_mpi_provider.runner.logs.reader import JobLogs
from airflow_mpi_provider.runner.report.report import diagnose

T = TypeVar("T")

_NAMES = ("cause", "host", "pod", "node", "termination_message")
"""The fields of a verdict that hold nothing of the program's output."""
_PODS = 20
_LINES = 2000
_LINE_LENGTH = 2000


async def diagnose_failure(snapshot: Snapshot, verdict: Verdict, logs: JobLogs) -> FailureReport:
    # Of a large job, only the pods that failed first are read.
    pods = sorted(
        (log.pod for log in logs.pods.values()),
        key=lambda pod: (not pod.main.exit_code, pod.main.finished_at or 0),
    )
    sources = {pod.uid: pod for pod in pods[:_PODS]}
    if verdict.pod:
        sources[verdict.pod.uid] = verdict.pod
    output = {}
    silent = silent_nodes(snapshot, verdict)
    for pod in sources.values():
        container = verdict.container if pod is verdict.pod else None
        lines = [] if pod.node in silent else await _last_lines(logs, pod, container)
        known = logs.pods.get(pod.uid)
        output[pod.name] = [*known.rank_hosts, *(lines or known.recent)] if known else lines

    def report() -> FailureReport:
        redact = logs.reporter.redact
        redacted = {name: list(map(redact, lines)) for name, lines in output.items()}
        return diagnose(replace(snapshot, agent=_redacted(snapshot.agent, redact)), verdict, redacted)

    return await asyncio.to_thread(report)


def _redacted(value: T, redact: Callable[[str], str]) -> T:
    """An event of the agent's, with each text in it redacted."""
    if isinstance(value, str):
        return cast(T, redact(value))
    if isinstance(value, tuple):
        return cast(T, tuple(_redacted(item, redact) for item in value))
    if isinstance(value, AgentState):
        return cast(
            T, replace(value, verdict=_redacted(value.verdict, redact), hang=_redacted(value.hang, redact))
        )
    if is_dataclass(value) and not isinstance(value, type):
        quoting = [each.name for each in fields(value) if each.name not in _NAMES]
        return cast(T, replace(value, **{name: _redacted(getattr(value, name), redact) for name in quoting}))
    return value


async def printed_exception(logs: JobLogs) -> str | None:
    """The last Python exception at the end of the output of a job that has succeeded."""
    for log in list(logs.pods.values())[:_PODS]:
        lines = await _last_lines(logs, log.pod, None) or list(log.recent)
        if exception := await asyncio.to_thread(last_exception, list(map(logs.reporter.redact, lines))):
            return f"{exception:.300}"
    return None


async def _last_lines(logs: JobLogs, pod: Pod, container: str | None) -> list[str]:
    reader = LogLines()
    joiner = LineJoiner()
    texts: list[str] = []

    def take(lines: list[Line]) -> None:
        joined = (text for line in lines for text in joiner.feed(line.text))
        texts.extend(text if text.startswith(CONTROL) else text[:_LINE_LENGTH] for text in joined)

    if not pod.gone:
        with contextlib.suppress(ClusterError, LogGoneError):
            async for chunk in logs.backend.log(logs.ref, pod, LogQuery(container, tail=_LINES)):
                take(reader.feed(chunk))
    take(reader.close())
    return texts + joiner.close()
