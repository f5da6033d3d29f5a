"""Runs one job's processes, stamps their output, and ends them when its own parent is gone.

It is a process of its own because a worker that is killed with SIGKILL cannot clean up. What to run is in the
job's folder. Anything on standard input stops the job; when that closes, the folder goes too. Standard output
reports every start and end as a line of JSON, and closes once no process is left.
"""

import concurrent.futures
import contextlib
import ctypes
import json
import math
import os
import re
import select
import selectors
import shutil
import signal
import subprocess
import sys
import time
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import psutil

PROCESSES_FILE = "processes.json"
GRACE = 3.0
"""Seconds between SIGTERM and SIGKILL. Airflow gives a task that it kills five in all."""
ABORTING = 8.0
"""Seconds in which mpirun must end after a rank has failed. Open MPI 5's may hang if one was starting."""
LINGERING = 5.0
"""Seconds for which what the ranks left in the background may go on, once they have all ended."""
_MPI_DAEMON = re.compile(r"orted|prted|orterun|prterun|prte|mpirun.*|mpiexec.*|.*pmi_proxy")
_RANK_SCRIPT = str(Path(__file__).with_name("rank.py"))
_CHUNK = 64 * 1024
_PR_SET_CHILD_SUBREAPER = 36


def end_descendants(monitor: int) -> None:
    """End what the monitor with this process id has started, whether or not it is still alive itself."""
    asked: set[psutil.Process] = set()
    deadline = time.monotonic() + GRACE
    while descendants := _descendants(monitor):
        overdue = time.monotonic() > deadline
        for process in descendants if overdue else descendants - asked:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL if overdue else signal.SIGTERM)
        asked |= descendants
        if time.monotonic() > deadline + GRACE:
            return  # What is left belongs to another user, or is stuck in the kernel.
        time.sleep(0.02)


def _descendants(monitor: int) -> set[psutil.Process]:
    """Its descendants, and for the orphans that it could not adopt, its session."""
    found = set(psutil.Process().children(recursive=True)) if monitor == os.getpid() else set()
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if pid != monitor and os.getsid(pid) == monitor:
                found.add(psutil.Process(pid))
    return set(filter(_alive, found))


def _alive(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _leftovers() -> list[psutil.Process]:
    """If mpirun has no rank left, the ranks' orphans for whose output it may be waiting."""
    found = []
    with contextlib.suppress(OSError, psutil.Error):
        descendants = list(filter(_alive, psutil.Process().children(recursive=True)))
        daemons = {process.pid for process in descendants if _MPI_DAEMON.fullmatch(process.name())}
        others = [process for process in descendants if process.pid not in daemons]
        if daemons and not any(process.ppid() in daemons for process in others):
            # What copies a rank's output ends by itself, once those that hold its pipes have.
            copiers = {each.pid for each in others if _RANK_SCRIPT in each.cmdline()}
            others = [each for each in others if each.pid not in copiers]
            pipes = {
                name for pid in daemons | copiers for name in _open_files(pid) if name.startswith("pipe:")
            }
            for process in (each for each in others if each.ppid() == os.getpid()):
                holds = any(
                    name in pipes or name.startswith("/dev/pts/") for name in _open_files(process.pid)
                )
                if holds and {"OMPI_COMM_WORLD_RANK", "PMI_RANK"} & process.environ().keys():
                    found.append(process)
    return found


def _open_files(pid: int) -> list[str]:
    return [str(link.readlink()) for link in Path(f"/proc/{pid}/fd").iterdir()]


def _report(name: str, **news: object) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, json.dumps({"name": name, "at": time.time(), **news}).encode() + b"\n")


class _Program:
    def __init__(self, given: dict[str, Any]) -> None:
        self.name, self._rank_failed = given["name"], given["rank_failed"].encode()
        self._log = Path(given["log"]).open("ab", buffering=0)  # noqa: SIM115
        self._stamp, self._mid_line = b"", False
        self.due = math.inf
        self._looked_at = self._busy_at = time.monotonic()
        self._signalled = False
        self.output, writer = os.pipe()
        os.set_blocking(self.output, False)
        try:
            self.process = subprocess.Popen(
                given["argv"],
                cwd=given["cwd"],
                env=given["env"],
                stdin=subprocess.DEVNULL,
                stdout=writer,
                stderr=writer,
                preexec_fn=os.setpgrp,
            )
        finally:
            os.close(writer)

    def copy(self) -> bool | None:
        """Move one chunk to the log. None if there is none now, False if there never will be."""
        try:
            chunk = os.read(self.output, _CHUNK)
        except BlockingIOError:
            return None
        if self._rank_failed in chunk:
            self.due = min(self.due, time.monotonic() + ABORTING)
        self._write(chunk)
        return bool(chunk)

    def end_leftovers(self) -> None:
        """mpirun waits until its ranks' output is closed, which a process in the background may never do."""
        if (now := time.monotonic()) < self._looked_at + 1:
            return
        self._looked_at = now
        if not (found := _leftovers()):
            self._busy_at = now
        elif (overdue := now - self._busy_at - LINGERING) > 0:
            if not (self._signalled or self._mid_line):
                self._write(b"airflow-mpi: the ranks have ended; stopping what they left in the background\n")
                self._signalled = True
            for process in found:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL if overdue > GRACE else signal.SIGTERM)

    def _write(self, chunk: bytes) -> None:
        if chunk:
            # Readers take a timestamp that goes back for a repeated line.
            self._stamp = max(
                self._stamp, datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%f000Z ").encode()
            )
            stamped = chunk[:-1].replace(b"\n", b"\n" + self._stamp) + chunk[-1:]
            self._log.write(stamped if self._mid_line else self._stamp + stamped)
            self._mid_line = not chunk.endswith(b"\n")

    def finish(self, code: int) -> None:
        # Something that the program left behind may go on writing, so this takes no more than a pipe holds.
        for _ in range(16):
            if not self.copy():
                break
        if self._mid_line:
            self._log.write(b"\n")
        _report(self.name, code=code if code >= 0 else 128 - code)


def _run(processes: list[dict[str, Any]], selector: selectors.BaseSelector, parent: int) -> None:
    running = {}
    for given in processes:
        try:
            program = _Program(given)
        except (OSError, ValueError) as error:
            _report(given["name"], code=127, message=str(error))
        else:
            running[program.process.pid] = program
            selector.register(program.output, selectors.EVENT_READ, program)
            _report(program.name)

    ender = None
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        while running:
            stop = os.getppid() != parent or any(time.monotonic() > each.due for each in running.values())
            for key, _ in selector.select(timeout=1):
                if isinstance(key.data, _Program):
                    if key.data.copy() is False:
                        selector.unregister(key.fd)
                elif key.fd == 0:
                    selector.unregister(0)
                    stop = True
                else:
                    stop |= bool(set(os.read(key.fd, 1024)) - {signal.SIGCHLD})
            # A job with an mpirun has no other program.
            next(iter(running.values())).end_leftovers()
            if stop and not ender:
                # In a thread, because a program that cannot write its last output would not end.
                ender = pool.submit(end_descendants, os.getpid())
            for pid, code in _reaped():
                if ended := running.pop(pid, None):
                    ended.process.returncode = code
                    ended.finish(code)
                    with contextlib.suppress(KeyError):
                        selector.unregister(ended.output)


def _reaped() -> list[tuple[int, int]]:
    """The ids and exit codes of the children that have ended, adopted ones included."""
    ended = []
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended.append((child[0], os.waitstatus_to_exitcode(child[1])))
    return ended


def main(folder: str, parent: int) -> None:
    if sys.platform == "linux":
        # A process that detaches itself then becomes our child, not the first process's.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    selector = selectors.SelectSelector()
    selector.register(signals, selectors.EVENT_READ)
    selector.register(0, selectors.EVENT_READ)
    try:
        _run(json.loads(Path(folder, PROCESSES_FILE).read_text()), selector, parent)
    finally:
        end_descendants(os.getpid())
        _reaped()
        os.close(1)
        # The logs stay for as long as the parent may read them.
        while os.getppid() == parent and not (select.select([0], [], [], 1)[0] and not os.read(0, 1024)):
            pass
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
