"""Finding, entering and ending each node's namespaces, by its supervisor's recorded identity.

A further node's namespaces lie within the first's, and its supervisor's id is one of the first's ids.
"""

import json
import os
import signal
from pathlib import Path

from sandbox.errors import SandboxError
from sandbox.layout import SUPERVISOR_RECORD
from sandbox.node import FIRST, NODES, Node
from sandbox.system import wait_until

KINDS = ("--mount", "--net", "--pid", "--uts", "--ipc")
"""The namespaces that each node has to itself, as options of ``unshare`` and ``nsenter``."""

_PROC = Path("/proc")


def record_supervisor(node: Node = FIRST) -> None:
    """Record the calling process, while ``/proc`` still shows the ids of whatever started the node."""
    pid = int((_PROC / "self").readlink().name)
    draft = _record(node).with_suffix(".draft")
    draft.write_text(json.dumps({"pid": pid, "birth": _birth(_PROC, pid)}))
    draft.replace(_record(node))


def supervisor_pid(node: Node = FIRST) -> int | None:
    """Return the supervisor's id, unless it has ended or the id now belongs to another process."""
    try:
        record = json.loads(_record(node).read_text())
        proc = _PROC if node == FIRST else _PROC / f"{supervisor_pid()}/root/proc"
        return int(record["pid"]) if _birth(proc, record["pid"]) == record["birth"] else None
    except (FileNotFoundError, ProcessLookupError):
        return None


def is_running(node: Node = FIRST) -> bool:
    """Tell whether this checkout's sandbox is running, with that node."""
    return supervisor_pid(node) is not None


def running_nodes() -> list[Node]:
    """Return the nodes that are running, cut or not."""
    return [node for node in NODES if is_running(node)]


def require(node: Node) -> int:
    """Return the id of a node's supervisor, or say how to start it."""
    if pid := supervisor_pid(node):
        return pid
    if not is_running():
        raise SandboxError("The sandbox is not running. Start it with `make sandbox`.")
    command = f"python -m sandbox up --nodes {NODES.index(node) + 1}"
    raise SandboxError(f"The node {node.name} is not running. Start it with `{command}`.")


def command_inside(*command: str | Path, node: Node = FIRST) -> list[str]:
    """Return a command line that runs ``command`` in a node's namespaces, in the current folder."""
    enter = ["nsenter", f"--target={require(FIRST)}", "--user", *KINDS]
    if node != FIRST:
        enter += ["nsenter", f"--target={require(node)}", *KINDS]
    return [*enter, "env", f"--chdir={Path.cwd()}", *map(str, command)]


def end() -> None:
    """Kill the first supervisor. It is PID 1 of its namespace, so the kernel ends all the rest."""
    pid = supervisor_pid()
    if pid is not None:
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_running(), f"process {pid} to end")


def _record(node: Node) -> Path:
    return SUPERVISOR_RECORD if node == FIRST else node.folder / SUPERVISOR_RECORD.name


def _birth(proc: Path, pid: int) -> str | None:
    """Return what tells a live process from any other that had or will have its id."""
    state, *fields = (proc / f"{pid}/stat").read_text().rpartition(")")[2].split()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None if state == "Z" else f"{boot} {fields[18]}"
