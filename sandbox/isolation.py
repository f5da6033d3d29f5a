"""Preparing new namespaces so that nothing in them can change the host's kernel settings."""

import os
import socket
from pathlib import Path

from sandbox import network
from sandbox.errors import SandboxError
from sandbox.namespaces import record_supervisor
from sandbox.node import FIRST, Node
from sandbox.system import run


def isolate(node: Node) -> None:
    """Set up a node's network and mounts. Must run before any part of it does."""
    if os.getpid() != 1:
        raise SandboxError("The supervisor runs only in its own namespaces: use `python -m sandbox up`.")
    record_supervisor(node)
    socket.sethostname(node.name)
    network.set_up(node)
    if node != FIRST:
        # These copies of the first node's mounts would keep its pods' volumes in use.
        run("umount", "--no-mtab", "--lazy", "/run", "/var/lib", "/var/log")
    _set_up_mounts(node.folder)


def _set_up_mounts(folder: Path) -> None:
    _mount("-t", "proc", "proc", "/proc")
    # A kubelet rewrites sysctls and cgroups wherever it can.
    for line in Path("/proc/mounts").read_text().splitlines():
        target = line.split()[1]
        if line.split()[2] in ("cgroup", "cgroup2") or target == "/sys/fs/cgroup":
            _mount("-o", "remount,bind,ro", target)
    for target in ("/proc/sys/vm", "/proc/sys/kernel", "/proc/sys/fs"):
        _mount("--bind", target, target)
        _mount("-o", "remount,bind,ro", target)
    _mount("-t", "tmpfs", "tmpfs", "/run")
    for target in ("var/lib", "var/log"):
        (folder / target).mkdir(parents=True)
        _mount("--bind", folder / target, f"/{target}")
    _mount("--make-rshared", "/")


def _mount(*arguments: str | Path) -> None:
    # Without the flag, mount keeps notes in the host's /run.
    run("mount", "--no-mtab", *arguments)
