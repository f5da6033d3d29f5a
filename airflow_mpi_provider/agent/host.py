"""All that the lead and the workers need from outside: processes, the network, logs and the time of day.

`system` implements this for a container or a local process. The simulation in the tests has its own.
"""

from __future__ import annotations

from typing import Any, Awaitable, Callable, Mapping, NamedTuple, Protocol, Sequence

from .facts import Process, Sample
from .gpus import Health
from .hangs import Frame
from .link import Connection, Link
from .messages import Hello, Message
from .readings import GpuLoad, Reading


class RankStart(NamedTuple):
    label: str
    variables: Mapping[str, str]
    defaults: Mapping[str, str]
    """The variables that it gets only if the pod lacks them."""


class RankObserver(Protocol):
    def rank_started(self, label: str, pid: int) -> None: ...

    async def rank_printed(self, label: str, text: bytes) -> None:
        """Takes whole, tagged lines, and returns when there is room for more."""

    async def rank_exited(self, label: str, pid: int, code: int | None) -> None:
        """Returns when the rank's launcher may learn of its exit."""

    def probed(self, process: Process) -> None: ...

    def leftovers_stopped(self) -> None: ...


class Programs(Protocol):
    """The processes of the job's program in one pod."""

    async def listen(self, observer: RankObserver) -> None:
        """Report every rank that starts in this pod, whoever starts it."""

    def begin(self, restarts: int, *, owns_shared_memory: bool) -> None:
        """Prepare for a run."""

    def set_size(self, ranks: int) -> None:
        """Tell a launcher and its ranks how many ranks the next run has."""

    async def run_ranks(self, ranks: Sequence[RankStart]) -> None:
        """Run the pod's program for each. Returns when all have exited and their output has ended."""

    async def host_ranks(self) -> None:
        """Look after the ranks that a launcher starts here, until this is cancelled."""

    async def run_launcher(self, printed: Callable[[bytes], Awaitable[None]]) -> int:
        """Run the lead's program, pass on its whole lines, and return its exit code."""

    def pause_launcher(self) -> None:
        """Keep the launcher from noticing anything from now on."""

    def resume_launcher(self) -> None: ...

    async def terminate_launcher(self) -> None:
        """Send it SIGTERM, and return when it has ended or has nothing to save."""

    async def terminate_launched(self) -> None:
        """Send SIGTERM to the ranks below a launcher in this pod, and return when they have ended."""

    async def terminate(self) -> None:
        """Send SIGTERM to the ranks or programs, and return when they have ended."""

    async def kill(self) -> bool:
        """Kill every process of the program. Returns False if one has not ended in time."""

    def sample(self, pod: str) -> Sample:
        """Where the ranks are, as far as their probes say."""

    def measure(self) -> Reading:
        """What the program uses and does, without its GPUs."""

    def freeze(self) -> None:
        """Stop the ranks where they are, so that their stacks can be compared."""

    async def stacks(self) -> dict[str, list[Frame]]:
        """The frozen ranks' stacks by their labels. Taking them ends those ranks."""

    def handle_command(self, link: Link, message: Message) -> None:
        """Act on a message about a command that a launcher runs in this pod."""


class Gpus(Protocol):
    """A check that cannot be made counts as passed."""

    async def check_before_run(self, *, follows_other_ranks: bool) -> Health:
        """Wait for earlier ranks' memory to be freed first."""

    async def check_after_run(self) -> Health: ...

    async def read_loads(self) -> Sequence[GpuLoad]:
        """Empty if the pod has no GPUs, or they cannot be read."""


class Volume(Protocol):
    """This pod's view of the volume of ``checkpoints``."""

    async def do(self, task: str, argument: str) -> Sequence[Any]:
        """Do one of `messages.ON_VOLUME` within a time limit, and return a `checkpoints.answers.Outcome`."""

    def cancel(self) -> None:
        """Keep the tasks that are under way from changing anything more."""


class Identity(NamedTuple):
    pod: str
    node: str
    address: str
    interface: str
    """The network interface that has the address."""
    has_devices: bool = False
    pod_index: int = 0
    """The pod's index in its Job."""


class Host(Protocol):
    identity: Identity

    @property
    def programs(self) -> Programs: ...

    @property
    def gpus(self) -> Gpus: ...

    @property
    def volume(self) -> Volume | None:
        """None in a job without ``checkpoints``."""

    def rename_hosts(self, renamed: Mapping[str, str]) -> None:
        """Write the job's first hostfile again, with these hosts in place of others. "" drops a host."""

    def unix_time(self) -> float: ...

    def new_id(self) -> str: ...

    def on_sigterm(self, callback: Callable[[], None]) -> None: ...

    def set_termination_message(self, text: str) -> None: ...

    async def write_log(self, text: bytes) -> None:
        """Write to the container's standard output."""

    async def dns_answers(self) -> bool:
        """Ask the cluster's DNS a question that no cache on this node can answer."""

    async def api_server_answers(self) -> bool: ...


class Reception(Protocol):
    """What the lead offers to those who bring it workers."""

    def admit(self, connection: Connection, hello: Hello) -> None:
        """Take in a worker's agent that has proved the job's key."""

    def admit_plain(self, name: str, link: Link) -> Callable[[], None]:
        """Take in a link that speaks for a worker without the agent. Returns what reports its loss."""

    def link_to(self, name: str) -> Link | None:
        """The link to the worker whose host name ends with this name, or that has such a position."""

    def needs_worker(self, name: str) -> bool:
        """Whether a position is vacant, and no worker whose host name ends with this name has called."""


class LeadHost(Host, Protocol):
    setup_exit_code: int | None
    """Set if ``setup`` has failed in this pod."""

    async def serve(self, reception: Reception) -> None:
        """Start to take calls from workers and from the launcher."""

    def handle_command(self, message: Message) -> None:
        """Act on a message about a command that the launcher runs on a worker."""

    def why_missing(self, name: str) -> str:
        """What is known of a worker that has not called."""

    def list_workers(self, names: Sequence[str]) -> None:
        """Tell an elastic launcher which workers it can use."""

    def free_port(self) -> int: ...

    def write_state(self, text: bytes) -> None:
        """Write events to the log that holds nothing else."""


class WorkerHost(Host, Protocol):
    async def dial(self, *, same_lead: bool) -> Connection:
        """:param same_lead: use the address of the last call, without looking it up again.
        :raises OSError: or ``asyncio.TimeoutError``, if no lead of this job answers.
        """
