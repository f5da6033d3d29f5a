"""Bringing the cluster up and down."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import yaml

from sandbox import conda, debian, host, images, layers, namespaces, network
from sandbox.credentials import Credentials
from sandbox.errors import SandboxError
from sandbox.layout import (
    API_SERVICE_ADDRESS,
    CHECKOUT,
    HOME,
    HOST_RECORD,
    KUBECONFIG,
    KUBECTL,
    LOGS,
    LOOPBACK,
    PKI,
    RUN,
    RUNTIME,
)
from sandbox.node import FIRST, NODES, TAINT, Node
from sandbox.recipes import PAUSE, Image
from sandbox.system import SYSTEM_PATH, empty_folder, fill_once, free_ports, locked, log_tail, run, wait_until

# Unpacked rather than installed, because containerd's package conflicts with Docker's.
_RUNTIME_PACKAGES = ("containerd", "runc", "containernetworking-plugins", "busybox-static")
_SUPERVISOR_LOG = "supervisor.log"


def up(wanted: Sequence[Image], nodes: int = 1, taint: bool = False) -> None:
    """Make sure that the cluster runs with these images and at least so many nodes, doing what is missing.

    With ``taint``, all nodes but the first take only pods that tolerate ``TAINT``. A cut node stays cut.
    """
    wanted = [PAUSE, *wanted]
    with locked(HOME / "cluster.lock"), ThreadPoolExecutor(max_workers=16) as pool:
        installs = [
            pool.submit(conda.install),
            pool.submit(fill_once, RUNTIME, _RUNTIME_PACKAGES, partial(debian.unpack, _RUNTIME_PACKAGES)),
        ]
        needed = dict.fromkeys(layer for image in wanted for layer in image.layers)
        builds = [pool.submit(layers.build, layer) for layer in needed]
        for install in installs:
            install.result()
        _wait_until_ready(FIRST, namespaces.is_running if namespaces.is_running() else _start())
        _advertise_disk(FIRST)
        _add_nodes(NODES[1:nodes], taint)
        for build in builds:
            build.result()
        images.load(wanted)


def down() -> None:
    """Stop the cluster and all its pods. Downloads and built images stay."""
    with locked(HOME / "cluster.lock"):
        namespaces.end()
        KUBECONFIG.unlink(missing_ok=True)


def url() -> str:
    """Return the API server's address on the host."""
    return str(yaml.safe_load(KUBECONFIG.read_text())["clusters"][0]["cluster"]["server"])


def is_ready(node: Node = FIRST) -> bool:
    """Tell whether a pod created now in the default namespace could be scheduled on a node."""
    credentials, api = Credentials(PKI), f"{url()}/api/v1"
    found = json.loads(credentials.read(f"{api}/nodes/{node.name}") or "{}")
    conditions = {each["type"]: each["status"] for each in found.get("status", {}).get("conditions", [])}
    taints = {each["key"] for each in found.get("spec", {}).get("taints", [])}
    return (
        conditions.get("Ready") == "True"
        and not taints & {"node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"}
        and bool(credentials.read(f"{api}/namespaces/default/serviceaccounts/default"))
    )


def _start() -> Callable[[], bool]:
    """Start an empty cluster that outlives this process, and return a check that it still lives."""
    empty_folder(RUN).chmod(0o711)
    LOGS.mkdir()
    HOST_RECORD.write_text(json.dumps(host.snapshot()))
    [port] = free_ports(1)
    credentials = Credentials(PKI)
    credentials.create([LOOPBACK, API_SERVICE_ADDRESS, *(node.address for node in NODES)])
    credentials.write_kubeconfig(KUBECONFIG, f"https://{LOOPBACK}:{port}")
    return _detach([sys.executable, "-m", "sandbox.keeper", str(port)], FIRST)


def _add_nodes(nodes: Sequence[Node], taint: bool) -> None:
    if taint and (present := [node.name for node in namespaces.running_nodes() if node != FIRST]):
        _kubectl("taint", "node", *present, "--overwrite", "{key}:{effect}".format_map(TAINT))
    checks = {
        node: partial(namespaces.is_running, node)
        if namespaces.is_running(node)
        else _start_node(node, taint)
        for node in nodes
        if not (namespaces.is_running(node) and network.is_cut(node))
    }
    for node, alive in checks.items():
        _wait_until_ready(node, alive)
        _advertise_disk(node)


def _start_node(node: Node, taint: bool) -> Callable[[], bool]:
    # If the node ran before and ended, its record may still say that it is ready.
    _kubectl("delete", "node", node.name, "--ignore-not-found")
    empty_folder(node.folder)
    empty_folder(node.logs)
    supervisor = [sys.executable, "-m", "sandbox.node_supervisor", node.name, *(["--taint"] if taint else [])]
    unshare = ["unshare", *namespaces.KINDS, "--fork", "--kill-child"]
    return _detach(namespaces.command_inside("env", f"--chdir={CHECKOUT}", *unshare, *supervisor), node)


def _detach(command: Sequence[str], node: Node) -> Callable[[], bool]:
    with (node.logs / _SUPERVISOR_LOG).open("wb") as log:
        process = subprocess.Popen(
            command,
            cwd=CHECKOUT,
            env={"PATH": SYSTEM_PATH},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    return lambda: process.poll() is None


def _wait_until_ready(node: Node, alive: Callable[[], bool]) -> None:
    def ready() -> bool:
        if not alive():
            raise SandboxError(f"The node {node.name} stopped. {log_tail(node.logs / _SUPERVISOR_LOG)}")
        return is_ready(node)

    wait_until(ready, f"the node {node.name} to be ready; the logs are in {node.logs}")


def _advertise_disk(node: Node) -> None:
    """Let pods request disk space, of which a kubelet that does not meter it reports none."""
    disk = {"ephemeral-storage": str(shutil.disk_usage(RUN).total)}
    patch = json.dumps({"status": {"capacity": disk, "allocatable": disk}})
    _kubectl("patch", "node", node.name, "--subresource=status", "--patch", patch)


def _kubectl(*arguments: str) -> None:
    run(KUBECTL, f"--kubeconfig={KUBECONFIG}", f"--cache-dir={RUN / 'kubectl'}", *arguments)
