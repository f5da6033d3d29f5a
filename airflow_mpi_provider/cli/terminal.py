"""A terminal or a pipe as a job's audience."""

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import TextIO

from airflow_mpi_provider.lifecycle.outcome import Status
from airflow_mpi_provider.runner.audience import Audience

_SHOWN_METRICS = 4


def tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def plain_audience(output: TextIO | None) -> Audience:
    def write(lines: list[str]) -> None:
        print(*lines, sep="\n", file=output, flush=True)

    return Audience(say=tell, warn=lambda text: tell(f"Warning: {text}"), output=write if output else None)


@contextlib.contextmanager
def live_audience(*, get_logs: bool, keep_stdout: bool) -> Iterator[Audience]:
    """On a terminal, a line of progress stays below the output. In a pipe there are plain lines only."""

    def audience() -> Audience:
        return plain_audience((sys.stderr if keep_stdout else sys.stdout) if get_logs else None)

    if not sys.stderr.isatty():
        yield audience()
        return

    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    spinner, began, latest = Spinner("dots"), time.monotonic(), ["Submitting"]

    def progress() -> Spinner:
        spinner.text = Text(f"{timedelta(seconds=int(time.monotonic() - began))}  {latest[0]}", "bold")
        return spinner

    async def publish(status: Status) -> None:
        latest[0] = _progress(status)

    console = Console(file=sys.stderr, soft_wrap=True)
    with Live(console=console, get_renderable=progress, transient=True, redirect_stdout=sys.stdout.isatty()):
        yield replace(audience(), publish=publish)


def _progress(status: Status) -> str:
    running = sum(pod.state == "Running" for pod in status.pods)
    parts = [
        status.state.value,
        f"{running}/{status.pod_count} pods" if len(status.pods) == status.pod_count else "",
        f"restart {status.restarts}" if status.restarts else "",
        *(
            f"{name} {value:.4g}"
            for name, value in list(status.metrics.items())[:_SHOWN_METRICS]
            if isinstance(value, int | float) and name.isprintable()
        ),
        status.reason[:80],
    ]
    return "  ".join(filter(None, parts))
