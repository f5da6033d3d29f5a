"""A pod's container, which runs the real agent and is its `host.Host`. It follows `system.hosts`."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence

from airflow_mpi_provider.agent import events
from airflow_mpi_provider.agent.gpus import Health
from airflow_mpi_provider.agent.host import Identity, Reception
from airflow_mpi_provider.agent.lead import Lead
from airflow_mpi_provider.agent.link import Connection
from airflow_mpi_provider.agent.messages import Envelope, Hello, Message
from airflow_mpi_provider.agent.positions import worker_positions
from airflow_mpi_provider.agent.readings import GpuLoad
from airflow_mpi_provider.agent.waiting import background
from airflow_mpi_provider.agent.worker import Worker
from airflow_mpi_provider.runner.logs.agent_events import EventLines
from tests.simulation import network
from tests.simulation.loop import Process
from tests.simulation.programs import FakePrograms
from tests.simulation.volume import FakeVolume
from tests.simulation.world import Node, World

EPOCH = 1_800_000_000.0
_PROBE_TIMEOUT = 1.4
_LOOKUP_TIMEOUT = 5.0
_SYN_SECONDS = 1.0
_SYN_TRIES = 2
_CHECK_SECONDS = 0.1


class FakeGpus:
    def __init__(self, node: Node) -> None:
        self._node = node

    async def check_before_run(self, *, follows_other_ranks: bool) -> Health:
        return await self.check_after_run()

    async def check_after_run(self) -> Health:
        await asyncio.sleep(_CHECK_SECONDS)
        return Health("GPU 0 needs a reset" if self._node.has_faulty_gpu else "")

    async def read_loads(self) -> list[GpuLoad]:
        return []


class Container:
    def __init__(
        self, world: World, pod: str, node: Node, programs: FakePrograms, changed: Callable[[], None]
    ) -> None:
        self.identity = Identity(pod, node.name, "10.0.0.1", "eth0")
        self.pod = pod
        self.node = node
        self.programs = programs
        self.gpus = FakeGpus(node)
        self.volume = FakeVolume(programs.training, node) if world.job.tends_checkpoints else None
        self.process = Process()
        self.sockets: list[network.Socket] = []
        self.is_placed = False
        """The scheduler has given it its node."""
        self.started_at = math.inf
        self.exited_at = math.inf
        self.exit_code: int | None = None
        """The agent's. The container outlasts the agent if a process in it is stuck."""
        self.termination_message = ""
        self.deleted_at: float | None = None
        self.has_reached_dns = False
        self.has_reached_api_server = False
        self._world = world
        self._changed = changed
        self._on_sigterm: Callable[[], None] = lambda: None

    @property
    def has_started(self) -> bool:
        return self.started_at < math.inf

    @property
    def has_ended(self) -> bool:
        return self.exit_code is not None and not self.programs.has_stuck_process

    def start(self) -> None:
        if self.exit_code is None and self.deleted_at is None:
            self.started_at = self._world.now
            self._world.note(self.pod, f"starts on {self.node.name}")
            self._world.loop.within(self.process, lambda: background(self._run()))

    def stop(self, grace: float) -> None:
        """Do what the kubelet does for a pod that has been deleted."""
        if self.exit_code is None:
            self._world.note(self.pod, "gets SIGTERM")
            self._world.loop.within(self.process, lambda: self._on_sigterm())
            self._world.loop.after(grace if self.has_started else 0, self._exit, 137, "the kubelet")

    async def _run_agent(self) -> int:
        raise NotImplementedError

    async def _run(self) -> None:
        self._exit(await self._run_agent(), "the end of its container")

    def _exit(self, code: int, killer: str) -> None:
        if self.exit_code is not None:
            return
        self._world.note(self.pod, f"exits with {code} and the message {self.termination_message!r}")
        self.exit_code = code
        self.exited_at = self._world.now
        self.process.is_alive = False
        self.programs.kill_all(killer)
        for socket in self.sockets:
            socket.abort()
        self._changed()

    def rename_hosts(self, renamed: Mapping[str, str]) -> None:
        """The simulated mpirun calls the workers by their positions."""
        self.programs.dropped_hosts = {host for host, current in renamed.items() if not current}

    def unix_time(self) -> float:
        return EPOCH + self._world.now

    def new_id(self) -> str:
        return self._world.chance.randbytes(8).hex()

    def on_sigterm(self, callback: Callable[[], None]) -> None:
        self._on_sigterm = callback

    def set_termination_message(self, text: str) -> None:
        self.termination_message = events.split_tally(text)[0]

    async def write_log(self, text: bytes) -> None:
        for line in text.decode().splitlines():
            if line.startswith("airflow-mpi: "):
                self._world.note(self.pod, f"says {line!r}")

    async def dns_answers(self) -> bool:
        answers = await _probe(self.node.is_connected)
        self.has_reached_dns |= answers
        return answers

    async def api_server_answers(self) -> bool:
        answers = await _probe(self._world.reaches_api_server(self.node))
        self.has_reached_api_server |= answers
        return answers

    def open_socket(self) -> network.Socket:
        socket = network.Socket(self._world, self.node, self.process)
        self.sockets.append(socket)
        return socket


async def _probe(is_answered: bool) -> bool:
    await asyncio.sleep(network.LATENCY if is_answered else _PROBE_TIMEOUT)
    return is_answered


class LeadContainer(Container):
    setup_exit_code: int | None = None

    def __init__(
        self, world: World, pod: str, node: Node, programs: FakePrograms, changed: Callable[[], None]
    ) -> None:
        super().__init__(world, pod, node, programs, changed)
        self.states: list[events.AgentState] = []
        """What Airflow would read from the log of events."""
        self._event_lines = EventLines(pod)

    async def _run_agent(self) -> int:
        job = self._world.job
        return await Lead(job, self, worker_positions(job)).run()

    async def serve(self, reception: Reception) -> None:
        self.programs.reception = reception

    def accept(self) -> network.Socket:
        reception = self.programs.reception
        if reception is None or not self.process.is_alive:
            raise ConnectionRefusedError("refused")
        socket = self.open_socket()

        def receive_hello(envelope: Envelope) -> None:
            assert isinstance(envelope.message, Hello)
            reception.admit(socket.connection, envelope.message)

        socket.connection.receiver = receive_hello
        return socket

    def handle_command(self, message: Message) -> None:
        raise AssertionError(f"no command sends {message}")

    def why_missing(self, name: str) -> str:
        return " has not called yet"

    def list_workers(self, names: Sequence[str]) -> None:
        raise AssertionError("no job is elastic")

    def free_port(self) -> int:
        return 20_000

    def write_state(self, text: bytes) -> None:
        for line in text.decode().splitlines():
            state = self._event_lines.feed(line)
            if isinstance(state, events.AgentState):
                self._add_state(state)

    def _add_state(self, state: events.AgentState) -> None:
        if not self.states or _summary(state) != _summary(self.states[-1]):
            self._world.note(self.pod, _summary(state))
            self._changed()
        self.states.append(state)


def _summary(state: events.AgentState) -> str:
    parts = [f"is in phase {state.phase}"]
    if state.phase == events.RUNNING and state.vacant_in_run:
        parts.append(f"{state.vacant_in_run} vacant")
    if state.phase == events.RESTARTING:
        parts.append(f"{state.faults[-1].cause}: {state.faults[-1].reason}")
    if state.verdict:
        parts.append(f"{state.verdict.cause}: {state.verdict.reason}")
    if state.replace:
        parts.append(f"replace {', '.join(state.replace)}")
    return "; ".join(parts)


class WorkerContainer(Container):
    leads: list[LeadContainer]
    position: str
    """That of the first pod in its line of successors."""
    name: str
    """The end of its host name."""

    async def _run_agent(self) -> int:
        return await Worker(self._world.job, self, self.name).run()

    async def dial(self, *, same_lead: bool) -> Connection:
        if not (same_lead or self.node.is_connected):
            await asyncio.sleep(_LOOKUP_TIMEOUT)
            raise OSError("the lookup has timed out")
        if not same_lead:
            self.lead = self.leads[-1]
        for _ in range(_SYN_TRIES):
            await asyncio.sleep(4 * network.LATENCY)
            if self.node.talks_to(self.lead.node) and self.lead.process.is_alive:
                return self._connect()
            await asyncio.sleep(_SYN_SECONDS)
        raise TimeoutError

    def _connect(self) -> Connection:
        theirs = self.lead.accept()
        ours = self.open_socket()
        network.pair(ours, theirs)
        return ours.connection
