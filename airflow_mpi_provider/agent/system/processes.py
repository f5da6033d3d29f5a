"""Starting the agent's children, and telling the program's processes from the others in the container."""

from __future__ import annotations

import asyncio
import contextlib
import os
import resource
import signal
from typing import Iterable, Iterator, Mapping, Sequence

from ..waiting import now
from .children import become_subreaper, reap
from .process_table import Process, ProcessTable, read_process, send_signal
from .rank import WRAPPER_NAME, own_environment

RANK_VARIABLES = (b"_COMM_WORLD_RANK", b"PMI_RANK", b"LOCAL_RANK")
_SHELLS = ("sh", "dash", "bash", "ash", "ksh", "zsh")
_STARTERS = ("uv", "timeout", "time")
_READERS = ("tee", "cat", "grep", "sed", "awk", "ts")
_KILL_SECONDS = 10.0
"""A process that outlives SIGKILL for this long is stuck in a driver or a file system."""


class Processes:
    def __init__(self, *, serves_ssh: bool) -> None:
        """:param serves_ssh: ranks may be started through an sshd in this container."""
        self.environment = own_environment()
        self._serves_ssh = serves_ssh
        self._top = _adopt_orphans()
        self._children: dict[int, asyncio.Future[int]] = {}
        self._own: set[int] = set()
        """The agent's own children that outlast a run."""
        self._helper_groups: set[int] = set()
        """The process groups of the agent's helpers, for as long as they have a member."""
        earlier = ProcessTable.read().below(self._top)
        self._earlier = {process.pid for process in earlier} - {os.getpid()}
        """What ``setup`` has left running, and sshd. They are no part of any run of the program."""
        self._open_files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        # The lead needs five descriptors for each worker.
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    def start(
        self,
        argv: Sequence[str],
        streams: Sequence[int | None] = (None, 1, 2),
        variables: Mapping[bytes, bytes] = {},
        *,
        outlasts_run: bool = False,
    ) -> tuple[int, asyncio.Future[int]]:
        """Returns its process id and its exit code. A stream that is None is ``/dev/null``."""
        actions = [
            (os.POSIX_SPAWN_OPEN, to, os.devnull, os.O_RDWR, 0)
            if own is None
            else (os.POSIX_SPAWN_DUP2, own, to)
            for to, own in enumerate(streams)
        ]
        # The shell gives the child the limit that the container had, and looks the program up as shells do.
        line = f'ulimit -Sn {self._open_files} 2>/dev/null; exec "$@"'
        pid = os.posix_spawn(
            "/bin/sh",
            ["sh", "-c", line, "sh", *argv],
            {**self.environment, **variables},
            file_actions=actions,
            setpgroup=0,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        )
        if outlasts_run:
            self._own.add(pid)
        self._children[pid] = asyncio.get_running_loop().create_future()
        return pid, self._children[pid]

    def start_helper(
        self, argv: Sequence[str], streams: Sequence[int | None]
    ) -> tuple[int, asyncio.Future[int]]:
        """Like `start`, for a tool of the agent. Neither it nor its orphans count as the program's."""
        pid, ended = self.start(argv, streams)
        self._helper_groups.add(pid)
        return pid, ended

    def has_helper(self, pid: int) -> bool:
        """Whether this helper, or a process that it has started, is still there."""
        self._forget_ended_helpers()
        return pid in self._helper_groups

    def kill_helper(self, pid: int) -> None:
        """Send SIGKILL to it and to the processes that it has started."""
        if self.has_helper(pid):
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)

    def _forget_ended_helpers(self) -> None:
        """The id of an empty group can be given to a process of the program."""
        self._helper_groups = set(filter(_has_members, self._helper_groups))

    def is_orphan(self, process: Process) -> bool:
        return process.parent in (self._top, 1) and process.pid not in self._children

    def of_program(self, table: ProcessTable, known: Iterable[int] = ()) -> list[Process]:
        """All processes of the program, however far they have detached themselves.

        :param known: ranks that may have been started from outside, as ``kubectl exec`` does.
        """
        found = {process.pid: process for process in self._program_below(table, self._top, is_program=True)}
        for pid in known:
            if pid in table.by_pid and pid not in found:
                found.update((each.pid, each) for each in (table.by_pid[pid], *table.below(pid)))
        return list(found.values())

    def _program_below(self, table: ProcessTable, pid: int, *, is_program: bool) -> Iterator[Process]:
        pending = [(pid, is_program)]
        for parent, are_program in pending:
            for child in table.children(parent):
                is_sshd = self._serves_ssh and child.name.startswith("sshd")
                is_agent = child.pid == os.getpid()
                is_spared = child.pid in self._earlier or child.pid in self._own
                is_helper = child.group in self._helper_groups
                belongs = are_program and not (is_sshd or is_agent or is_spared or is_helper)
                if belongs:
                    yield child
                pending.append((child.pid, belongs or is_sshd or is_agent))

    def of_others(self, table: ProcessTable) -> list[Process]:
        """What runs beside the program and the agent, such as a server that ``setup`` has started."""
        return [
            process
            for process in table.all
            if process.pid in self._earlier
            and process.name != "sleep"
            and not any(each.name.startswith("sshd") for each in (process, *table.below(process.pid)))
        ]

    async def kill_all(self, known: Sequence[int]) -> bool:
        """Returns False if a process has not ended. One that belongs to another user is not waited for."""
        deadline = now() + _KILL_SECONDS
        while True:
            found = self.of_program(ProcessTable.read(), known)
            signalled = [process for process in found if send_signal(process.pid, signal.SIGKILL)]
            if not signalled or now() > deadline:
                return not signalled
            await asyncio.sleep(0.01 if now() < deadline - _KILL_SECONDS + 1 else 0.2)

    def _reap(self) -> None:
        for pid, exit_code in reap():
            self._earlier.discard(pid)
            self._own.discard(pid)
            ended = self._children.pop(pid, None)
            if ended and not ended.done():
                ended.set_result(exit_code)
        self._forget_ended_helpers()


def signal_targets(table: ProcessTable, process: Process, *, is_program: bool) -> Iterator[Process]:
    """The processes at or below this one that are to get SIGTERM.

    A shell does not pass signals on, so its children count too. Other programs' children do not: a data
    loader that died first would take its parent down before that had saved anything.

    :param is_program: this process is known to run the user's program.
    """
    if process.name == WRAPPER_NAME:
        is_program = True
    elif is_program or process.has_variable(*RANK_VARIABLES):
        yield process
        if process.name not in _SHELLS and not process.name.endswith(".sh"):
            return
        is_program = True
    for child in table.children(process.pid):
        yield from signal_targets(table, child, is_program=is_program)


def only_wait(
    table: ProcessTable, processes: Sequence[Process], joined: Sequence[int], parents: Sequence[int]
) -> bool:
    """Whether none of a program's processes could still start a rank.

    :param joined: those that wait for their group, or are in it.
    :param parents: the Pythons that only wait for their children.
    """
    helpers = {each.pid for pid in joined for each in table.below(pid) if not each.is_python}

    def waits(process: Process) -> bool:
        is_shell = process.name in _SHELLS or process.name.endswith(".sh")
        is_between = is_shell or process.name in (*_STARTERS, WRAPPER_NAME)
        if is_between or process.pid in parents:
            return bool(table.children(process.pid)) or process.pid in joined
        is_tracker = process.has_argument(b"multiprocessing.resource_tracker")
        return process.pid in joined or process.pid in helpers or process.name in _READERS or is_tracker

    return all(map(waits, processes))


async def terminate(targets: Sequence[Process]) -> None:
    """Send SIGTERM, and return when they have ended."""
    for process in targets:
        send_signal(process.pid, signal.SIGTERM)
    for process in targets:
        while read_process(process.pid):
            await asyncio.sleep(0.05)


def _has_members(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _adopt_orphans() -> int:
    """Returns the id of the process that becomes the parent of whatever the program leaves behind."""
    if os.getpid() == 1:
        return 1
    try:
        become_subreaper()
    except ImportError:
        return os.getppid()  # That is start.sh, the container's first process.
    return os.getpid()
