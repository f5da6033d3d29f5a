"""The living processes, and what ``/proc`` shows of each."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Iterator, NamedTuple

_FORKED_WITHOUT_EXEC = 0x40
"""The kernel's PF_FORKNOEXEC."""
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
_MPI_DAEMON = re.compile(r"orted|prted|orterun|prterun|prte|mpirun.*|mpiexec.*|.*pmi_proxy")


class Memory(NamedTuple):
    """The bytes that a process has resident."""

    private: int = 0
    mapped: int = 0
    """Of files and of shared memory."""


class Process(NamedTuple):
    pid: int
    parent: int
    name: str
    group: int
    sleeps: bool
    has_executed: bool
    """Whether it has called ``execve`` since it was forked."""
    cpu_seconds: float = 0
    """With those of its children that have ended."""

    @property
    def leads_group(self) -> bool:
        return self.group == self.pid

    @property
    def is_mpi_daemon(self) -> bool:
        """mpirun counts as one."""
        return bool(_MPI_DAEMON.fullmatch(self.name))

    @property
    def is_python(self) -> bool:
        with contextlib.suppress(OSError):
            program = os.path.basename(os.readlink(f"/proc/{self.pid}/exe"))
            return program.startswith(("python", "platform-python"))
        return False

    def memory(self) -> Memory:
        pages = _read(f"/proc/{self.pid}/statm").split()
        if not pages:
            return Memory()
        resident = int(pages[1]) * _PAGE_BYTES
        mapped = int(pages[2]) * _PAGE_BYTES
        return Memory(resident - mapped, mapped)

    def has_argument(self, part: bytes) -> bool:
        return part in _read(f"/proc/{self.pid}/cmdline")

    def has_variable(self, *names: bytes) -> bool:
        """Whether it was started with a variable whose name ends in one of these."""
        environment = _read(f"/proc/{self.pid}/environ")
        return any(name + b"=" in environment for name in names)

    def open_files(self) -> set[str]:
        """Paths, and names such as ``pipe:[1234]``."""
        folder = f"/proc/{self.pid}/fd"
        found = set()
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(folder):
                with contextlib.suppress(OSError):
                    found.add(os.readlink(f"{folder}/{descriptor}"))
        return found

    def mapped_files(self) -> set[str]:
        lines = os.fsdecode(_read(f"/proc/{self.pid}/maps")).splitlines()
        return {line[line.index("/") :] for line in lines if "/" in line}


class ProcessTable:
    def __init__(self, processes: list[Process]) -> None:
        self.all = processes
        self.by_pid = {process.pid: process for process in processes}
        self._children: dict[int, list[Process]] = {}
        for process in processes:
            self._children.setdefault(process.parent, []).append(process)

    @classmethod
    def read(cls) -> ProcessTable:
        pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
        return cls([process for process in map(read_process, pids) if process])

    def children(self, pid: int) -> list[Process]:
        return self._children.get(pid, [])

    def below(self, pid: int) -> Iterator[Process]:
        """The descendants of a process, parents first."""
        parents = [pid]
        for parent in parents:
            for child in self.children(parent):
                parents.append(child.pid)
                yield child


def read_process(pid: int) -> Process | None:
    """None if it has ended."""
    start, _, rest = _read(f"/proc/{pid}/stat").rpartition(b") ")
    fields = rest.split()
    # A process whose first thread has ended looks dead while its other threads still run.
    if not start or (fields[0] == b"Z" and fields[17] == b"1"):
        return None
    return Process(
        pid=pid,
        parent=int(fields[1]),
        name=os.fsdecode(start.partition(b"(")[2]),
        group=int(fields[2]),
        sleeps=fields[0] == b"S",
        has_executed=not int(fields[6]) & _FORKED_WITHOUT_EXEC,
        cpu_seconds=sum(map(int, fields[11:15])) / _TICKS_A_SECOND,
    )


def send_signal(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True


def _read(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read()
    return b""
