"""Stands in for the kubelet: starts each pod's first process, stamps its output, and reports its end.

It is a process of its own, because an Airflow worker that is killed with SIGKILL cannot clean up. Its pods
are listed in the job's folder, and its orders come on standard input. Standard output has a line of JSON for
each `PodChange`, and closes once no process is left.

It runs without site-packages, so it imports only the standard library and the agent.
"""

import contextlib
import json
import os
import selectors
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from airflow_mpi_provider.agent.system.children import become_subreaper, reap
from airflow_mpi_provider.agent.system.process_table import Process, ProcessTable, send_signal
from airflow_mpi_provider.agent.system.rank import WRAPPER_NAME

PODS_FILE = "pods.json"
GRACE = 3
"""Seconds between SIGTERM and SIGKILL. Airflow gives a task that it kills five in all."""
STOP = b"s"
"""The order to end all processes."""
DELETE = b"d"
"""The order to end all processes, and to remove the job's folder."""

_POLL_SECONDS = 0.02
_CHUNK = 64 * 1024
_CHUNKS_IN_A_PIPE = 16
_NOT_STARTED = 127


class PodCommand(NamedTuple):
    """A pod's first process."""

    name: str
    argv: Sequence[str]
    variables: Mapping[str, str]
    working_dir: str
    log: str


class PodChange(NamedTuple):
    name: str
    at: float
    exit_code: int | None = None
    """None if the pod has started."""
    error: str = ""
    """Why the pod's process could not start, or was lost."""


class _Log:
    """A pod's log file, with a timestamp before each line."""

    def __init__(self, path: str) -> None:
        self._file = Path(path).open("ab", buffering=0)  # noqa: SIM115
        self._stamp = b""
        self._is_mid_line = False

    def write(self, chunk: bytes) -> None:
        now = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%f000Z ").encode()
        # Readers take a timestamp that goes back for a repeated line.
        self._stamp = max(self._stamp, now)
        stamped = chunk[:-1].replace(b"\n", b"\n" + self._stamp) + chunk[-1:]
        self._file.write(stamped if self._is_mid_line else self._stamp + stamped)
        self._is_mid_line = not chunk.endswith(b"\n")

    def close(self) -> None:
        if self._is_mid_line:
            self._file.write(b"\n")
        self._file.close()


class _Pod:
    def __init__(self, command: PodCommand) -> None:
        self.name = command.name
        self._log = _Log(command.log)
        # The writing end stays open here too, so that the output has no end before the process has.
        self.output, self._writer = os.pipe()
        os.set_blocking(self.output, False)
        self.process = subprocess.Popen(
            command.argv,
            cwd=command.working_dir,
            env=command.variables,
            stdin=subprocess.DEVNULL,
            stdout=self._writer,
            stderr=self._writer,
            # A `setup` that signals its process group then reaches no other pod.
            preexec_fn=os.setpgrp,
        )

    def copy_output(self, chunks: int = 1) -> None:
        with contextlib.suppress(BlockingIOError):
            for _ in range(chunks):
                self._log.write(os.read(self.output, _CHUNK))

    def finish(self, exit_code: int) -> None:
        self.process.returncode = exit_code
        # Something that the pod has left behind may go on writing, so this takes no more than a pipe holds.
        self.copy_output(_CHUNKS_IN_A_PIPE)
        self._log.close()
        os.close(self._writer)
        _report(PodChange(self.name, time.time(), exit_code))


class _Kubelet:
    def __init__(self, parent: int) -> None:
        self._parent = parent
        self._running: dict[int, _Pod] = {}
        self._is_told_to_stop = False
        self._is_told_to_delete = False
        self._has_input = True
        self._selector = selectors.DefaultSelector()
        self._selector.register(0, selectors.EVENT_READ, self._read_orders)
        self._signals, wakeup = os.pipe()
        self._selector.register(self._signals, selectors.EVENT_READ, self._read_signals)
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)

    @property
    def _is_parent_gone(self) -> bool:
        """A process that the parent has forked may keep our input open."""
        return not self._has_input or os.getppid() != self._parent

    def run(self, commands: Sequence[PodCommand]) -> None:
        """Return when all pods have ended, or have to be stopped."""
        for command in commands:
            self._start(command)
        while self._running and not (self._is_told_to_stop or self._is_parent_gone):
            self._wait(1)

    def stop(self) -> None:
        """Return when no process is left."""
        deadline = time.monotonic() + GRACE
        if self._is_told_to_stop:
            # The agents pass the signal on to the ranks, as they do in a cluster.
            for pid in self._running:
                send_signal(pid, signal.SIGTERM)
            while self._running and time.monotonic() < deadline:
                self._wait(_POLL_SECONDS)
        end_processes(os.getpid(), deadline, self._wait)
        self._wait(0)

    def wait_until_deleted(self) -> None:
        """The logs must stay for as long as the parent may read them."""
        while not (self._is_told_to_delete or self._is_parent_gone):
            self._wait(1)

    def _start(self, command: PodCommand) -> None:
        try:
            pod = _Pod(command)
        except (OSError, ValueError) as error:
            _report(PodChange(command.name, time.time(), _NOT_STARTED, str(error)))
            return
        self._running[pod.process.pid] = pod
        self._selector.register(pod.output, selectors.EVENT_READ, pod.copy_output)
        _report(PodChange(pod.name, time.time()))

    def _wait(self, seconds: float) -> None:
        """Handle what happens first within this time."""
        for key, _ in self._selector.select(seconds):
            key.data()
        for pid, exit_code in reap():
            if pod := self._running.pop(pid, None):
                self._selector.unregister(pod.output)
                pod.finish(exit_code)

    def _read_orders(self) -> None:
        orders = os.read(0, _CHUNK)
        if orders:
            self._is_told_to_stop = True
            self._is_told_to_delete |= DELETE in orders
        else:
            self._has_input = False
            self._selector.unregister(0)

    def _read_signals(self) -> None:
        numbers = os.read(self._signals, _CHUNK)
        if any(number != signal.SIGCHLD for number in numbers):
            self._is_told_to_stop = True


def end_processes(kubelet: int, deadline: float, wait: Callable[[float], None] = time.sleep) -> None:
    """Send SIGTERM to all that this kubelet has started, and SIGKILL from the deadline on.

    mpirun and the ranks' wrappers get no SIGTERM, and end with their ranks. The kubelet itself may have
    ended. A process that outlives SIGKILL is not waited for long: it belongs to another user, or is stuck in
    the kernel.
    """
    warned: set[int] = set()
    while (processes := _processes_of(kubelet)) and time.monotonic() < deadline + GRACE:
        for process in processes:
            if time.monotonic() >= deadline:
                send_signal(process.pid, signal.SIGKILL)
            elif process.pid not in warned and not _would_kill_ranks(process):
                send_signal(process.pid, signal.SIGTERM)
                warned.add(process.pid)
        wait(_POLL_SECONDS)


def _would_kill_ranks(process: Process) -> bool:
    """mpirun kills ranks that still save when it gets SIGTERM, or when one of their wrappers dies of it."""
    return process.is_mpi_daemon or process.name == WRAPPER_NAME


def _processes_of(kubelet: int) -> list[Process]:
    """The other members of the kubelet's session, and the descendants of all members."""
    table = ProcessTable.read()
    found: dict[int, Process] = {}
    for process in table.all:
        with contextlib.suppress(OSError):
            if process.pid not in found and os.getsid(process.pid) == kubelet:
                found.update((each.pid, each) for each in (process, *table.below(process.pid)))
    return [process for process in found.values() if process.pid != kubelet]


def _report(change: PodChange) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, json.dumps(change).encode() + b"\n")


def main(folder: str, parent: int) -> None:
    # A process that outlives its pod then becomes our child, even if it has left our session.
    become_subreaper()
    kubelet = _Kubelet(parent)
    try:
        listed = json.loads(Path(folder, PODS_FILE).read_text())
        kubelet.run([PodCommand(*fields) for fields in listed])
        kubelet.stop()
    except BaseException:
        end_processes(os.getpid(), time.monotonic() + GRACE)
        raise
    # This closes our output, which tells the parent that no process is left.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    kubelet.wait_until_deleted()
    shutil.rmtree(folder, ignore_errors=True)
