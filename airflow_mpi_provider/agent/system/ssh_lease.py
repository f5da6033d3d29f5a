"""Keeps our ``ssh`` from starting before mpirun has put it into a process group.

Open MPI forks, and then calls ``setpgid`` on the child while the child executes ``ssh``. If the child comes
first, as it often does on a busy node, the call fails and mpirun prints a warning. Nothing of ours runs in
the child until then, but the kernel makes ``execve`` wait while the lead holds a lease on the file.
"""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import signal
import time

from ..job import Job
from .process_table import ProcessTable

_MAX_WAIT_SECONDS = 2.0
_RENEWAL_SECONDS = 0.05


def copy_for_open_mpi(job: Job, environment: dict[bytes, bytes]) -> str:
    """Make Open MPI start a copy of our ssh, since only a file's owner can lease it. Returns its path."""
    ssh = f"{job.scripts}/bin/ssh"
    copy = f"{job.folder}/bin/ssh"
    with contextlib.suppress(OSError):
        os.mkdir(os.path.dirname(copy))
        with open(ssh, "rb") as source, open(copy, "wb") as target:
            target.write(source.read())
        os.chmod(copy, 0o755)
    for name in (b"OMPI_MCA_plm_rsh_agent", b"PRTE_MCA_plm_ssh_agent"):
        if environment.get(name) == ssh.encode() and os.access(copy, os.X_OK):
            environment[name] = copy.encode()
    return copy


async def hold(path: str) -> None:
    """Runs until it is cancelled. Returns where there is no such file, or the kernel has no leases."""
    opened = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGIO, opened.set)
    with contextlib.suppress(OSError), open(path, "rb") as file:
        while True:
            opened.clear()
            # No lease is given while another process has the file open.
            with contextlib.suppress(BlockingIOError):
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
                await opened.wait()
                await _until_parents_sleep()
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            await asyncio.sleep(_RENEWAL_SECONDS)


async def _until_parents_sleep() -> None:
    """mpirun does not sleep between a fork and its ``setpgid``, so once it sleeps it has made that call."""
    end = time.monotonic() + _MAX_WAIT_SECONDS
    while time.monotonic() < end:
        processes = ProcessTable.read().all
        parents = {each.parent for each in processes if each.leads_group and not each.has_executed}
        if all(each.sleeps for each in processes if each.pid in parents and each.pid != os.getpid()):
            return
        await asyncio.sleep(0.005)
