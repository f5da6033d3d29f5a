"""`host.Programs` with the ranks of `training`. It follows `system.programs.RealPrograms`."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence

from airflow_mpi_provider.agent.facts import Sample
from airflow_mpi_provider.agent.hangs import Frame
from airflow_mpi_provider.agent.host import RankObserver, RankStart, Reception
from airflow_mpi_provider.agent.link import Link
from airflow_mpi_provider.agent.messages import Message, RunCommand
from airflow_mpi_provider.agent.positions import worker_positions
from airflow_mpi_provider.agent.readings import Reading
from airflow_mpi_provider.agent.waiting import Changes, background
from tests.simulation.launcher import Daemon, Mpirun
from tests.simulation.training import Activity, Rank, Training
from tests.simulation.world import Node

_LAST_LINES_SECONDS = 1.0
_KILL_SECONDS = 10.0
_DUMP_SECONDS = 5.0
_LAUNCH_SECONDS = 0.3
_WAITING = Frame("/app/train.py", 9, "step", "dist.all_reduce(gradients)", is_secret=False)
_BUSY = Frame("/app/train.py", 5, "load", "queue.get()", is_secret=False)


class FakePrograms:
    def __init__(self, training: Training, launchers: dict[int, Mpirun], pod: str, node: Node) -> None:
        """:param launchers: the job's mpirun in each generation, which all pods share."""
        self.reception: Reception | None = None
        self.dropped_hosts: set[str] = set()
        """Those that the hostfile no longer has."""
        self.training = training
        self._world = training.world
        self._launchers = launchers
        self._pod = pod
        self._node = node
        self._changes = Changes()
        self._pids = itertools.count(100)
        self._restarts = 0
        self._launched_size = training.world.schedule.ranks
        """``AIRFLOW_MPI_NP``."""
        self._ranks: list[Rank] = []
        """Those of the run that has not been killed."""
        self._reported: list[Rank] = []
        self._all_ranks: list[Rank] = []
        self._mpirun: Mpirun | None = None
        self._daemon: Daemon | None = None

    @property
    def has_stuck_process(self) -> bool:
        return any(rank.is_stuck for rank in self._all_ranks)

    async def listen(self, observer: RankObserver) -> None:
        self._observer = observer

    def begin(self, restarts: int, *, owns_shared_memory: bool) -> None:
        self._restarts = restarts

    def set_size(self, ranks: int) -> None:
        self._launched_size = ranks

    async def run_ranks(self, ranks: Sequence[RankStart]) -> None:
        variables = [start.variables for start in ranks]
        await asyncio.wait([self._start(int(each["RANK"]), int(each["SIZE"])) for each in variables])

    async def host_ranks(self) -> None:
        await asyncio.Event().wait()

    async def run_launcher(self, printed: Callable[[bytes], Awaitable[None]]) -> int:
        job = self._world.job
        positions = [position.name for position in worker_positions(job)]
        hosts = [name for name in positions if f"{job.name}-{name}" not in self.dropped_hosts]
        mpirun = Mpirun(self._world, self._node, self._launched_size)
        self._mpirun = mpirun
        self._launchers[self._restarts] = mpirun
        await asyncio.sleep(_LAUNCH_SECONDS)
        while mpirun.is_paused and not mpirun.exit_code.done():
            await asyncio.sleep(_LAUNCH_SECONDS)
        if not mpirun.exit_code.done():
            self._launch(mpirun, hosts)
        return await asyncio.shield(mpirun.exit_code)

    def _launch(self, mpirun: Mpirun, hosts: Sequence[str]) -> None:
        assert self.reception
        schedule = self._world.schedule
        first_ranks = itertools.count(0, schedule.ranks_per_pod)
        if schedule.lead_has_ranks:
            self._start_daemon(next(first_ranks))
        for host in hosts:
            if link := self.reception.link_to(host):
                link.send(RunCommand(host, b"%d" % next(first_ranks)))
            else:
                mpirun.report_exit(self._node, 255)

    def handle_command(self, link: Link, message: Message) -> None:
        assert isinstance(message, RunCommand)
        self._start_daemon(int(message.payload))

    def _start_daemon(self, first_rank: int) -> None:
        mpirun = self._launchers[self._restarts]
        if mpirun.exit_code.done():
            return
        self._daemon = mpirun.start_daemon(self._node)
        for offset in range(self._world.schedule.ranks_per_pod):
            self._start(first_rank + offset, self._launched_size)

    def pause_launcher(self) -> None:
        if self._mpirun:
            self._mpirun.is_paused = True

    def resume_launcher(self) -> None:
        if self._mpirun:
            self._mpirun.resume()

    async def terminate_launcher(self) -> None:
        if self._mpirun:
            self._mpirun.end(143)

    async def terminate_launched(self) -> None:
        """No launcher runs within a pod."""

    def sample(self, pod: str) -> Sample:
        return Sample()

    def measure(self) -> Reading:
        return Reading()

    async def terminate(self) -> None:
        ranks = self._running()
        for rank in ranks:
            rank.sigterm()
        await self._changes.until(lambda: not any(rank.is_running for rank in ranks))

    async def kill(self) -> bool:
        for rank in self._running():
            rank.sigkill("the agent")
        await self._changes.until(lambda: not self._running(), _LAST_LINES_SECONDS)
        self.kill_all("the agent")
        if self.has_stuck_process:
            await asyncio.sleep(_KILL_SECONDS)
        self._ranks = []
        return not self.has_stuck_process

    def kill_all(self, sender: str) -> None:
        for rank in self._ranks:
            rank.sigkill(sender)
        if self._daemon:
            self._daemon.die()
        if self._mpirun:
            self._mpirun.end(137)

    def freeze(self) -> None:
        for rank in self._running():
            rank.freeze()

    async def stacks(self) -> dict[str, list[Frame]]:
        frozen = [rank for rank in self._running() if rank.activity is Activity.FROZEN]
        for rank in frozen:
            rank.sigkill("the taking of its stack", code=None)
        await self._changes.until(lambda: not any(rank.is_running for rank in frozen), _DUMP_SECONDS)
        return {str(rank.number): _stack(rank) for rank in frozen}

    def _running(self) -> list[Rank]:
        return [rank for rank in self._ranks if rank not in self._reported]

    def _start(self, number: int, size: int) -> asyncio.Future[None]:
        rank = self.training.generation(self._restarts).start_rank(number, size, self._pod, self._node)
        self._ranks.append(rank)
        self._all_ranks.append(rank)
        if self._daemon:
            self._daemon.ranks.append(rank)
        return background(self._wrap(rank, self._daemon))

    async def _wrap(self, rank: Rank, daemon: Daemon | None) -> None:
        """Do what `system.rank` does."""
        label = str(rank.number)
        pid = next(self._pids)
        self._observer.rank_started(label, pid)
        while isinstance(report := await rank.reports.get(), bytes):
            await self._observer.rank_printed(label, report)
        self._reported.append(rank)
        self._changes.notify()
        if rank in self._ranks:
            await self._observer.rank_exited(label, pid, report)
        if daemon:
            daemon.report_exit(report)


def _stack(rank: Rank) -> list[Frame]:
    if rank.is_stuck:
        return []
    return [_BUSY if rank.has_hung else _WAITING]
