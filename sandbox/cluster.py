"""Bringing the cluster up and down."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import yaml

from sandbox import conda, debian, host, images, layers, namespaces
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
    NODE_ADDRESS,
    NODE_NAME,
    PKI,
    RUN,
    RUNTIME,
)
from sandbox.recipes import PAUSE, Image
from sandbox.system import SYSTEM_PATH, empty_folder, fill_once, free_ports, locked, log_tail, run, wait_until

# Unpacked rather than installed, because containerd's package conflicts with Docker's.
_RUNTIME_PACKAGES = ("containerd", "runc", "containernetworking-plugins", "busybox-static")
_SUPERVISOR_LOG = LOGS / "supervisor.log"


def up(wanted: Sequence[Image]) -> None:
    """Make sure that the cluster is running and has these images, doing only what is missing."""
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
        _wait_until_ready(namespaces.is_running if namespaces.is_running() else _start())
        _advertise_disk()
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


def is_ready() -> bool:
    """Tell whether a pod created now in the default namespace would be scheduled."""
    credentials, api = Credentials(PKI), f"{url()}/api/v1"
    node = json.loads(credentials.read(f"{api}/nodes/{NODE_NAME}") or "{}")
    conditions = {each["type"]: each["status"] for each in node.get("status", {}).get("conditions", [])}
    taints = {each["key"] for each in node.get("spec", {}).get("taints", [])}
    return (
        conditions.get("Ready") == "True"
        and "node.kubernetes.io/not-ready" not in taints
        and bool(credentials.read(f"{api}/namespaces/default/serviceaccounts/default"))
    )


def _start() -> Callable[[], bool]:
    """Start an empty cluster that outlives this process, and return a check that it still lives."""
    empty_folder(RUN).chmod(0o711)
    LOGS.mkdir()
    HOST_RECORD.write_text(json.dumps(host.snapshot()))
    [port] = free_ports(1)
    credentials = Credentials(PKI)
    credentials.create([LOOPBACK, NODE_ADDRESS, API_SERVICE_ADDRESS])
    credentials.write_kubeconfig(KUBECONFIG, f"https://{LOOPBACK}:{port}")
    with _SUPERVISOR_LOG.open("wb") as log:
        keeper = subprocess.Popen(
            [sys.executable, "-m", "sandbox.keeper", str(port)],
            cwd=CHECKOUT,
            env={"PATH": SYSTEM_PATH},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    return lambda: keeper.poll() is None


def _wait_until_ready(alive: Callable[[], bool]) -> None:
    def ready() -> bool:
        if not alive():
            raise SandboxError(f"The cluster stopped. {log_tail(_SUPERVISOR_LOG)}")
        return is_ready()

    wait_until(ready, f"the node to be ready; the logs are in {LOGS}")


def _advertise_disk() -> None:
    """Let pods request disk space, of which a kubelet that does not meter it reports none."""
    disk = {"ephemeral-storage": str(shutil.disk_usage(RUN).total)}
    patch = json.dumps({"status": {"capacity": disk, "allocatable": disk}})
    run(
        *(KUBECTL, f"--kubeconfig={KUBECONFIG}", f"--cache-dir={RUN / 'kubectl'}"),
        *("patch", "node", NODE_NAME, "--subresource=status", "--patch", patch),
    )
