"""Finding, entering and ending the sandbox's namespaces, by the supervisor's recorded identity."""

import json
import os
import signal
from pathlib import Path

from sandbox.errors import SandboxError
from sandbox.layout import SUPERVISOR_RECORD
from sandbox.system import wait_until


def record_supervisor() -> None:
    """Record the calling process, while ``/proc`` is still the host's and shows the host's ids."""
    pid = int(Path("/proc/self").readlink().name)
    draft = SUPERVISOR_RECORD.with_suffix(".draft")
    draft.write_text(json.dumps({"pid": pid, "birth": _birth(pid)}))
    draft.replace(SUPERVISOR_RECORD)


def supervisor_pid() -> int | None:
    """Return the supervisor's id, unless it has ended or the id now belongs to another process."""
    try:
        record = json.loads(SUPERVISOR_RECORD.read_text())
        return int(record["pid"]) if _birth(record["pid"]) == record["birth"] else None
    except (FileNotFoundError, ProcessLookupError):
        return None


def is_running() -> bool:
    """Tell whether this checkout's sandbox is running."""
    return supervisor_pid() is not None


def command_inside(*command: str | Path) -> list[str]:
    """Return a command line that runs ``command`` in the sandbox's namespaces, in the current folder."""
    pid = supervisor_pid()
    if pid is None:
        raise SandboxError("The sandbox is not running. Start it with `make sandbox`.")
    enter = ["nsenter", f"--target={pid}", "--user", "--mount", "--net", "--pid", "--uts", "--ipc"]
    return [*enter, "env", f"--chdir={Path.cwd()}", *map(str, command)]


def end() -> None:
    """Kill the supervisor. It is PID 1 of its namespace, so the kernel ends all the rest."""
    pid = supervisor_pid()
    if pid is not None:
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_running(), f"process {pid} to end")


def _birth(pid: int) -> str | None:
    """Return what tells a live process from any other that had or will have its id."""
    state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None if state == "Z" else f"{boot} {fields[18]}"
