"""A running sandbox leaves the host alone and is reachable on loopback only."""

import json
import os
import socket
import subprocess
import sys
from ipaddress import ip_network
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import sandbox
from sandbox import cluster, host, layout
from sandbox.apiserver import bare_api_server
from sandbox.namespaces import supervisor_pid
from sandbox.node import FIRST, named
from sandbox.system import run

LOOPBACK_IN_PROC = "0100007F"


def listeners(pid: int) -> set[tuple[str, int]]:
    """Return the TCP addresses on which a process listens in this test's network namespace."""
    descriptors = {os.path.realpath(path).rpartition("/")[2] for path in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [
        line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()
    ]
    addresses = [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in descriptors]
    return {(address, int(port, 16)) for address, port in addresses}


def parent(pid: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def test_the_host_is_as_it_was_before_the_start(supervisor: int, nodes) -> None:
    before, now = json.loads(layout.HOST_RECORD.read_text()), host.snapshot()

    assert now == before


@pytest.mark.parametrize("kind", ["user", "mnt", "net", "pid", "uts", "ipc"])
def test_the_supervisor_shares_no_namespace_with_the_host(supervisor: int, kind: str) -> None:
    assert Path(f"/proc/{supervisor}/ns/{kind}").readlink() != Path(f"/proc/self/ns/{kind}").readlink()


@pytest.mark.parametrize("kind", ["mnt", "net", "pid", "uts", "ipc"])
def test_each_node_has_namespaces_of_its_own(nodes, kind: str) -> None:
    link = f"/proc/self/ns/{kind}"
    inside = [
        run(*sandbox.command_inside("readlink", link, node=named(name)))
        for name in (FIRST.name, *nodes.names)
    ]

    assert len({*inside, run("readlink", link)}) == 4


@pytest.mark.parametrize("name", ["sandbox", "sandbox-2"])
def test_kernel_settings_and_cgroups_are_read_only_inside(nodes, name: str) -> None:
    table = run(*sandbox.command_inside("cat", "/proc/mounts", node=named(name)))
    mounts = [line.split() for line in table.splitlines()]
    modes = {target: options.split(",")[0] for _, target, _, options, *_ in mounts}
    cgroups = [target for _, target, kind, *_ in mounts if kind.startswith("cgroup")]

    assert cgroups
    for target in ["/proc/sys/vm", "/proc/sys/kernel", "/proc/sys/fs", *cgroups]:
        assert modes[target] == "ro", target


def test_the_network_inside_has_no_route_out(nodes) -> None:
    routes = run(*sandbox.command_inside(layout.BUSYBOX, "ip", "route"))

    networks = [ip_network(line.split()[0]) for line in routes.splitlines()]
    assert len(networks) >= 3
    assert all(network.subnet_of(ip_network(layout.POD_NETWORK)) for network in networks)


def test_the_only_listener_on_the_host_is_the_api_on_loopback(supervisor: int) -> None:
    unshare = parent(supervisor)
    keeper = parent(unshare)

    found = listeners(keeper) | listeners(unshare) | listeners(supervisor)

    assert found == {(LOOPBACK_IN_PROC, urlsplit(cluster.url()).port)}


def test_exec_runs_inside_and_reaches_the_api(supervisor: int) -> None:
    script = "hostname; kubectl get --raw /readyz; exit 7"
    command = [sys.executable, "-m", "sandbox", "exec", "--", "sh", "-c", script]

    result = subprocess.run(command, cwd=layout.CHECKOUT, capture_output=True, text=True, check=False)

    assert (result.stdout.split(), result.returncode) == ([layout.NODE_NAME, "ok"], 7)


def test_a_second_up_keeps_the_running_cluster(supervisor: int) -> None:
    run(sys.executable, "-m", "sandbox", "up", cwd=layout.CHECKOUT)

    assert supervisor_pid() == supervisor


@pytest.mark.skipif(sys.platform != "linux", reason="kube-apiserver is packaged for Linux only")
def test_the_bare_api_server_listens_on_loopback_until_its_block_ends(tmp_path: Path) -> None:
    with bare_api_server(tmp_path, ["--runtime-config=batch/v1=false"]) as server:
        port = urlsplit(server.url).port
        kubectl = (sandbox.KUBECTL, f"--kubeconfig={server.kubeconfig}", f"--cache-dir={tmp_path}")
        served = run(*kubectl, "api-versions").split()

        assert listeners(server.pid) == {(LOOPBACK_IN_PROC, port)}
        assert "v1" in served
        assert "batch/v1" not in served

    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((layout.LOOPBACK, port))
