"""Preparing new namespaces so that nothing in them can change the host's kernel settings."""

import os
import socket
from pathlib import Path

from sandbox.errors import SandboxError
from sandbox.layout import API_SERVICE_ADDRESS, BUSYBOX, NODE_ADDRESS, NODE_NAME, RUN
from sandbox.system import run


def isolate() -> None:
    """Set up the mounts and the network. Must run before any part of the cluster does."""
    if os.getpid() != 1:
        raise SandboxError("The supervisor runs only in its own namespaces: use `python -m sandbox up`.")
    socket.sethostname(NODE_NAME)
    _set_up_mounts()
    _set_up_network()


def _set_up_mounts() -> None:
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
        (RUN / target).mkdir(parents=True)
        _mount("--bind", RUN / target, f"/{target}")
    _mount("--make-rshared", "/")


def _mount(*arguments: str | Path) -> None:
    # Without the flag, mount keeps notes in the host's /run.
    run("mount", "--no-mtab", *arguments)


def _set_up_network() -> None:
    for command in (
        "link set lo up",
        "link add cni0 type bridge",
        # Otherwise a bridge borrows a port's hardware address, and changes it as pods come and go.
        "link set cni0 address 02:00:0a:f4:00:01",
        f"address add {NODE_ADDRESS}/16 dev cni0",
        f"address add {API_SERVICE_ADDRESS}/32 dev cni0",
        "link set cni0 up",
    ):
        run(BUSYBOX, "ip", *command.split())
    # There is no route out. A router says so at once, where a plain host lets the pod time out.
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
