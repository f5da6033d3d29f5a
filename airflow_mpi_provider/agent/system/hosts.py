"""`host.LeadHost` and `host.WorkerHost` for a container, or for a process that stands in for one."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import re
import select
import signal
import socket
import time
from typing import Callable, Mapping, Sequence

from ..host import Identity, Reception, Volume
from ..job import Job
from ..link import Connection
from ..messages import Message
from ..waiting import background
from . import hostfile, names, ssh_lease, tls
from .commands import CommandClient
from .nvidia_smi import NvidiaSmi
from .processes import Processes
from .programs import RealPrograms

_PORTS = range(20_000, 30_000)
"""Jobs on a node's network share its ports. These lie below those of outgoing connections."""
_CONNECT_SECONDS = 1.4
_GET_INTERFACE_ADDRESS = 0x8915
_DEVICE = r"/dev/(nvidia\d|kfd|dxg|dri/renderD|accel|hl\d|neuron|davinci|cambricon|mtgpu|vfio/\d)"
_LEAD_NAME_SECONDS = 200
"""How long training-operator's workers wait for the master's name."""
_ONLY_FROM_THE_LEAD = {
    b"OMPI_MCA_plm_rsh_no_tree_spawn": b"1",
    b"PRTE_MCA_plm_ssh_no_tree_spawn": b"1",
    b"OMPI_MCA_if_base_do_not_resolve": b"1",
    b"I_MPI_HYDRA_BRANCH_COUNT": b"0",
}
"""Only the lead's agent can start a command in another pod, and it needs no address for that."""


class _RealHost:
    def __init__(self, job: Job, argv: Sequence[str], *, serves_ssh: bool = False) -> None:
        address = os.environ["AIRFLOW_MPI_POD_ADDRESS"]
        self.identity = Identity(
            pod=os.environ["AIRFLOW_MPI_POD"],
            node=os.environ.get("AIRFLOW_MPI_NODE", ""),
            address=address,
            interface=_interface(address),
            # A local job keeps off the machine's own GPU unless it asks for one.
            has_devices=job.in_cluster and _has_devices(),
            pod_index=int(os.environ.get("AIRFLOW_MPI_INDEX") or 0),
        )
        self._job = job
        self._processes = Processes(serves_ssh=serves_ssh)
        self.programs = RealPrograms(job, self._processes, argv)
        self.gpus = NvidiaSmi(self._processes)
        self.volume = _volume(job)

    def rename_hosts(self, renamed: Mapping[str, str]) -> None:
        hostfile.rewrite(f"{self._job.scripts}-hosts/hostfile", os.environ["AIRFLOW_MPI_HOSTFILE"], renamed)

    def unix_time(self) -> float:
        return time.time()

    def new_id(self) -> str:
        return os.urandom(8).hex()

    def on_sigterm(self, callback: Callable[[], None]) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, callback)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def set_termination_message(self, text: str) -> None:
        path = self._job.termination_log
        if os.path.exists(path):
            with contextlib.suppress(OSError), open(path, "w") as file:
                file.write(text)

    async def write_log(self, text: bytes) -> None:
        """Other processes share the descriptor, so it stays blocking and a thread waits for it."""
        await asyncio.get_running_loop().run_in_executor(None, _write_all, text)

    async def dns_answers(self) -> bool:
        return await names.server_answers()

    async def api_server_answers(self) -> bool:
        """It is asked nothing, so this needs no permission."""
        try:
            address = os.environ["KUBERNETES_SERVICE_HOST"]
            connecting = asyncio.open_connection(address, int(os.environ["KUBERNETES_SERVICE_PORT"]))
            _, writer = await asyncio.wait_for(connecting, _CONNECT_SECONDS)
        except (OSError, KeyError, ValueError, asyncio.TimeoutError):
            return False
        writer.close()
        return True


class RealLeadHost(_RealHost):
    def __init__(self, job: Job, argv: Sequence[str], called_hosts: Mapping[str, str]) -> None:
        """:param called_hosts: the workers that wait for a call by SSH or kubectl, by their positions."""
        super().__init__(job, argv)
        self.setup_exit_code = _read_number(f"{job.folder}/setup-failed")
        self._called_hosts = called_hosts
        self._call_errors: Mapping[str, str] = {}
        self._commands: CommandClient | None = None
        self._doorbell: int | None = None
        with contextlib.suppress(OSError):
            self._doorbell = os.open(f"{job.folder}/doorbell", os.O_RDWR | os.O_NONBLOCK)

    async def serve(self, reception: Reception) -> None:
        job = self._job
        workers = len(self._called_hosts) or sum(role.pods for role in job.roles[1:])
        if workers:
            context = tls.context(job.key_file, server=True)
            background(tls.Listener(self.identity.address, job.port, context, reception.admit).serve(workers))
        if job.has_launcher and job.in_cluster and not self._called_hosts:
            self._serve_launcher(reception)
        if job.alone and job.lead_host:
            await names.wait_for([job.lead_host], 1, _LEAD_NAME_SECONDS)
        if self._called_hosts:
            from .sessions import Sessions

            sessions = Sessions(job, self._processes, reception, self._called_hosts, self.identity.address)
            self._call_errors = sessions.errors
            sessions.start()

    def _serve_launcher(self, reception: Reception) -> None:
        self._commands = CommandClient(self._job, reception)
        background(self._commands.serve())
        self._processes.environment.update(_ONLY_FROM_THE_LEAD)
        background(ssh_lease.hold(ssh_lease.copy_for_open_mpi(self._job, self._processes.environment)))

    def handle_command(self, message: Message) -> None:
        if self._commands:
            self._commands.handle(message)

    def why_missing(self, name: str) -> str:
        if self._called_hosts:
            return f": {self._call_errors.get(name) or 'no answer yet'}"
        return " has not called yet"

    def list_workers(self, names: Sequence[str]) -> None:
        """discover_hosts.sh reads this folder."""
        folder = f"{self._job.folder}/ready"
        os.makedirs(folder, exist_ok=True)
        wanted = {f"{self._job.name}-{name}" for name in names}
        present = set(os.listdir(folder))
        for host in present - wanted:
            os.unlink(f"{folder}/{host}")
        for host in wanted - present:
            open(f"{folder}/{host}", "w").close()

    def free_port(self) -> int:
        address = self.identity.address
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        while True:
            port = _PORTS[int.from_bytes(os.urandom(2), "big") % len(_PORTS)]
            with contextlib.suppress(OSError), socket.create_server((address, port), family=family):
                return port

    def write_state(self, text: bytes) -> None:
        """events.sh prints the file whenever the pipe has a line. A full disk leaves the earlier state."""
        path = f"{self._job.folder}/state"
        with contextlib.suppress(OSError):
            with open(f"{path}.new", "wb") as file:
                file.write(text)
            os.replace(f"{path}.new", path)
            if self._doorbell is not None:
                os.write(self._doorbell, b"\n")


class RealWorkerHost(_RealHost):
    def __init__(self, job: Job, name: str, argv: Sequence[str], *, is_called: bool) -> None:
        """:param is_called: the lead has called by SSH or kubectl, and hold.sh has left its address."""
        serves_ssh = job.in_cluster and not os.path.exists(f"{job.folder}/dials")
        super().__init__(job, argv, serves_ssh=serves_ssh)
        self._name = name
        self._is_called = is_called
        self._tls = tls.context(job.key_file, server=False)
        self._has_waited_for_names = False
        self._lead_address = ""
        if job.has_launcher and not serves_ssh:
            # Open MPI's daemon refuses to start where the launcher's ssh does not exist.
            ssh_lease.copy_for_open_mpi(job, self._processes.environment)

    async def dial(self, *, same_lead: bool) -> Connection:
        if not same_lead:
            self._lead_address = await self._find_lead()
        return await tls.dial(self._lead_address, self._job.port, self._tls)

    async def _find_lead(self) -> str:
        job = self._job
        if self._is_called:
            with open(f"{job.folder}/lead-address") as file:
                return file.read().strip()
        pods = sum(role.pods for role in job.roles)
        if job.in_cluster and not self._has_waited_for_names:
            # With each worker's own names, all that the program may look up exist by the time that it starts.
            own = [name.format(host=f"{job.name}-{self._name}") for name in job.own_names]
            await names.wait_for([*own, job.lead_host], pods)
            self._has_waited_for_names = True
        if job.replaces_lead:
            return await names.current_address(job.lead_host, pods)
        return await names.address(job.lead_host)


def _volume(job: Job) -> Volume | None:
    if not job.tends_checkpoints:
        return None
    from ..checkpoints.volume import RealVolume

    return RealVolume(job.training_folder)


def _write_all(text: bytes) -> None:
    """What nobody reads any more is dropped."""
    rest = memoryview(text)
    with contextlib.suppress(OSError):
        while rest:
            try:
                rest = rest[os.write(1, rest) :]
            except BlockingIOError:
                select.select([], [1], [])


def _read_number(path: str) -> int | None:
    with contextlib.suppress(FileNotFoundError), open(path) as file:
        return int(file.read())
    return None


def _has_devices() -> bool:
    """A runtime can give a pod an accelerator that its spec does not show, but not without a device file."""
    paths: list[str] = []
    for folder in ("/dev", "/dev/dri", "/dev/vfio"):
        with contextlib.suppress(OSError):
            paths += [f"{folder}/{name}" for name in os.listdir(folder)]
    return any(re.match(_DEVICE, path) for path in paths)


def _interface(address: str) -> str:
    """The network interface that has the pod's address. Empty if that is one of IPv6."""
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, name.encode().ljust(256, b"\0"))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return ""
