"""The programs ``lead JOB.json PROGRAM...`` and ``worker JOB.json POSITION PROGRAM...``."""

from __future__ import annotations

import asyncio
import asyncio.sslproto
import contextlib
import os
import re
import traceback
from typing import Any, Awaitable, Callable

from ..job import Job
from ..output.lines import CONTROL
from ..waiting import FAILED_PART
from .hosts import RealLeadHost, RealWorkerHost

_INTERNAL_ERROR = 70
_TLS_BUFFER_BYTES = 17 * 1024
_DOORBELL = 9
"""The descriptor on which start.sh holds the pipe of events.sh."""


def lead(path: str, *argv: str) -> int:
    from ..lead import Lead
    from ..positions import Position, worker_positions

    job = _read_job(path)
    if job.alone:
        role = next(each for each in job.roles if each.name == os.environ["AIRFLOW_MPI_GROUP"])
        job = job._replace(roles=[role._replace(decides=True)])
    elif os.path.exists(f"{job.folder}/doorbell"):
        # events.sh ends when nobody has its pipe open, so no child may inherit that.
        with contextlib.suppress(OSError):
            os.set_inheritable(_DOORBELL, False)
    called_hosts = _called_hosts(job)
    if job.in_cluster and not job.alone:
        os.write(1, f"{CONTROL}transport {_transport(job)}\n".encode())
    positions = [Position(name, 1, index) for index, name in enumerate(called_hosts)] or worker_positions(job)
    return _run(lambda: Lead(job, RealLeadHost(job, argv, called_hosts), positions).run())


def worker(path: str, name: str, *argv: str) -> int:
    from ..worker import Worker

    job = _read_job(path)
    is_called = os.path.exists(f"{job.folder}/lead-address")
    return _run(lambda: Worker(job, RealWorkerHost(job, name, argv, is_called=is_called), name).run())


def _read_job(path: str) -> Job:
    with open(path) as file:
        return Job.from_json(file.read())


def _transport(job: Job) -> str:
    if os.path.exists(f"{job.folder}/dials"):
        return "agent"
    reason = ", since this controller gives the launcher no name" if job.expects_dials else ""
    return f"{job.transport}{reason}"


def _called_hosts(job: Job) -> dict[str, str]:
    """The hosts that lead.sh has taken from the hostfile, by the names of their positions."""
    with contextlib.suppress(FileNotFoundError), open(f"{job.folder}/hosts") as file:
        prefix = re.compile(f"^{re.escape(job.name)}-")
        return {prefix.sub("", host.partition(".")[0]): host for host in file.read().split()}
    return {}


def _run(program: Callable[[], Awaitable[int]]) -> int:
    async def start() -> int:
        return await program()

    # From Python 3.11, each TLS connection keeps a buffer of this size, which is 256 KiB by default.
    asyncio.sslproto.SSLProtocol.max_size = _TLS_BUFFER_BYTES
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(_handle_error)
    return loop.run_until_complete(start())


def _handle_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """An agent that has lost one of its parts must not look healthy."""
    if context["message"] != FAILED_PART:
        loop.default_exception_handler(context)
        return
    error = context["exception"]
    traceback.print_exception(type(error), error, error.__traceback__)
    os._exit(_INTERNAL_ERROR)
