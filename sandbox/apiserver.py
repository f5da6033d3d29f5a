"""etcd and an API server alone, for tests that write statuses themselves. Needs no root."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from sandbox import conda, control_plane
from sandbox.credentials import Credentials
from sandbox.errors import SandboxError
from sandbox.layout import LOOPBACK
from sandbox.system import free_ports, log_tail, wait_until


@dataclass(frozen=True)
class ApiServer:
    """How to reach a running API server as its admin."""

    url: str
    token: str
    ca_file: Path
    kubeconfig: Path
    pid: int
    etcd_url: str


@contextmanager
def bare_api_server(folder: Path, flags: Sequence[str] = ()) -> Iterator[ApiServer]:
    """Serve the Kubernetes API on loopback, with state and logs in a new or empty ``folder``.

    No controller runs: Jobs get no pods, and deleting an owner leaves its dependants.
    ``flags`` are added to kube-apiserver's.
    """
    conda.install()
    credentials = Credentials(folder / "pki")
    credentials.create([LOOPBACK])
    port, etcd_port, peer_port = free_ports(3)
    url, kubeconfig = f"https://{LOOPBACK}:{port}", folder / "kubeconfig"
    credentials.write_kubeconfig(kubeconfig, url)
    commands = {
        folder / "etcd.log": control_plane.etcd(folder / "etcd", etcd_port, peer_port),
        folder / "kube-apiserver.log": [
            *control_plane.api_server(credentials, LOOPBACK, port, etcd_port),
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=ServiceAccount",
            "--allow-privileged",
            *flags,
        ],
    }
    with ExitStack() as stack:
        processes = {log: stack.enter_context(_running(command, log)) for log, command in commands.items()}

        def ready() -> bool:
            for log, process in processes.items():
                if process.poll() is not None:
                    raise SandboxError(f"{log.stem} stopped. {log_tail(log)}")
            return all(credentials.read(url + path) for path in ("/readyz", "/api/v1/namespaces/default"))

        wait_until(ready, f"the API server, whose logs are in {folder}")
        pid = processes[folder / "kube-apiserver.log"].pid
        etcd_url = f"http://{LOOPBACK}:{etcd_port}"
        yield ApiServer(url, credentials.token, credentials.ca_file, kubeconfig, pid, etcd_url)


@contextmanager
def _running(command: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            yield process
        finally:
            process.kill()
