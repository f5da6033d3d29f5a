"""A terminal or a pipe as a job's reporter."""

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import TextIO

from airflow_mpi_provider.cli.pipes import print_if_read
from airflow_mpi_provider.job.stored.status import Status
from airflow_mpi_provider.runner.reporter import Reporter

_SHOWN_METRICS = 4


def print_status(text: str) -> None:
    print_if_read(text, sys.stderr)


def plain_reporter(output: TextIO | None) -> Reporter:
    return Reporter(
        info=print_status,
        warn=lambda text: print_status(f"Warning: {text}"),
        output=(lambda lines: print_if_read("\n".join(lines), output)) if output else None,
    )


@contextlib.contextmanager
def live_reporter(*, get_logs: bool, keep_stdout: bool) -> Iterator[Reporter]:
    """On a terminal, a line of progress stays below the output. In a pipe there are plain lines only."""

    def reporter() -> Reporter:
        # The streams are looked up late, because rich replaces them while it shows progress.
        if not get_logs:
            return plain_reporter(None)
        return plain_reporter(sys.stderr if keep_stdout else sys.stdout)

    if not sys.stderr.isatty():
        yield reporter()
        return

    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    spinner = Spinner("dots")
    began = time.monotonic()
    latest = "Submitting"

    def progress() -> Spinner:
        elapsed = timedelta(seconds=int(time.monotonic() - began))
        spinner.text = Text(f"{elapsed}  {latest}", "bold")
        return spinner

    async def publish(status: Status) -> None:
        nonlocal latest
        latest = _progress(status)

    console = Console(file=sys.stderr, soft_wrap=True)
    with Live(console=console, get_renderable=progress, transient=True, redirect_stdout=sys.stdout.isatty()):
        yield replace(reporter(), publish=publish)


def _progress(status: Status) -> str:
    parts = [status.state.value]
    # The status of a large job lists only some of its pods, so the running ones cannot be counted.
    if len(status.pods) == status.pod_count:
        running = sum(pod.state == "Running" for pod in status.pods)
        parts.append(f"{running}/{status.pod_count} pods")
    if status.restarts:
        parts.append(f"restart {status.restarts}")
    if status.overview and status.overview.training:
        parts.append(status.overview.training.description)
    for name, value in list(status.metrics.items())[:_SHOWN_METRICS]:
        if isinstance(value, int | float) and name.isprintable():
            parts.append(f"{name} {value:.4g}")
    if status.reason:
        parts.append(status.reason[:80])
    return "  ".join(parts)
