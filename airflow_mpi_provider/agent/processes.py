"""Starting, finding and ending processes. The agent may be its container's first, and so reap every
orphan."""

from __future__ import annotations

import asyncio
import contextlib
import os
import resource
import signal
import time
import traceback
from typing import Any, Awaitable, Callable, Iterator, NamedTuple, Sequence

from .job import Job
from .rank import own_environment

_FORKED_WITHOUT_EXEC = 0x40
"""The kernel's PF_FORKNOEXEC."""

_tasks: set[asyncio.Future[Any]] = set()


def background(work: Awaitable[Any]) -> asyncio.Future[Any]:
    """Run it beside the caller. An agent that has lost one of its parts must not look healthy."""

    def ended(task: asyncio.Future[Any]) -> None:
        _tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            traceback.print_exception(type(error), error, error.__traceback__)
            os._exit(70)

    task = asyncio.ensure_future(work)
    _tasks.add(task)
    task.add_done_callback(ended)
    return task


class Changes:
    """Waiting for a condition, which is looked at again whenever something has happened."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        end = time.monotonic() + (float("inf") if seconds is None else seconds)
        while not condition():
            if (left := end - time.monotonic()) <= 0:
                return False
            timer = asyncio.get_running_loop().call_later(min(left, 1), self.notify)
            await self._event.wait()
            timer.cancel()
        return True


class Processes:
    def __init__(self, job: Job) -> None:
        self._job, self._environment = job, own_environment()
        self._children: dict[int, asyncio.Future[int]] = {}
        # What `setup` has left running is no part of any run of the program.
        self.spared = set(descendants(self._top, set()))
        self.spared.discard(os.getpid())
        self._open_files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # The lead needs five for each worker.
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    @property
    def _top(self) -> int:
        with open(f"{self._job.folder}/top") as file:
            return int(file.read())

    def start(
        self, argv: Sequence[str], streams: Sequence[int | None] = (None, 1, 2)
    ) -> tuple[int, asyncio.Future[int]]:
        """Its process id and its exit code. None stands for /dev/null."""
        actions = [
            (os.POSIX_SPAWN_OPEN, to, os.devnull, os.O_RDWR, 0)
            if own is None
            else (os.POSIX_SPAWN_DUP2, own, to)
            for to, own in enumerate(streams)
        ]
        pid = os.posix_spawn(
            "/bin/sh",
            ["sh", "-c", f'ulimit -Sn {self._open_files} 2>/dev/null; exec "$@"', "sh", *argv],
            self._environment,
            file_actions=actions,
            setpgroup=0,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        )
        self._children[pid] = asyncio.get_running_loop().create_future()
        return pid, self._children[pid]

    def script(self, line: str, output: int = 1) -> tuple[int, asyncio.Future[int]]:
        """Start a line that calls the functions of common.sh."""
        return self.start(
            ["/bin/sh", "-c", f'. "$0/common.sh"; {line}', self._job.scripts], (None, output, 2)
        )

    def set_variable(self, name: str, value: int) -> None:
        """For all that starts from now on."""
        self._environment[name.encode()] = b"%d" % value
        with open(f"{self._job.folder}/environment", "a") as file:
            file.write(f"export {name}={value}\n")

    async def kill_all(self) -> None:
        """Return when nothing is left of what we have started, however far it has detached itself."""
        while found := [pid for pid in descendants(self._top, self.spared) if pid != os.getpid()]:
            if not [pid for pid in found if send_signal(pid, signal.SIGKILL)]:
                return  # These belong to another user.
            await asyncio.sleep(0.01)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = child
                self.spared.discard(pid)
                ended = self._children.pop(pid, None)
                if ended and not ended.done():
                    ended.set_result(128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else status >> 8)


def send_signal(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True


class Process(NamedTuple):
    pid: int
    parent: int
    leads_group: bool
    sleeps: bool
    has_executed: bool
    """Whether it has called ``execve`` since it was forked."""


def process_table() -> list[Process]:
    """The living processes."""
    table = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            fields = file.read().rpartition(b") ")[2].split()
            # A process whose first thread has ended looks dead while the others still run.
            if fields[0] != b"Z" or fields[17] != b"1":
                process = Process(
                    pid=int(name),
                    parent=int(fields[1]),
                    leads_group=int(fields[2]) == int(name),
                    sleeps=fields[0] == b"S",
                    has_executed=not int(fields[6]) & _FORKED_WITHOUT_EXEC,
                )
                table.append(process)
    return table


def descendants(top: int, without: set[int]) -> Iterator[int]:
    """The living processes below ``top``, parents first, except those given and their own descendants."""
    children: dict[int, list[int]] = {}
    for process in process_table():
        children.setdefault(process.parent, []).append(process.pid)
    parents = [top]
    for parent in parents:
        found = [pid for pid in children.get(parent, ()) if pid not in without]
        parents += found
        yield from found
