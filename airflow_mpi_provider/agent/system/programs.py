"""`host.Programs` with real processes. Each rank runs under `rank`, which reports through a socket."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import sys
from typing import Awaitable, Callable, Sequence

from .. import frames
from ..facts import Sample
from ..hangs import Frame
from ..host import RankObserver, RankStart
from ..job import PER_POD, Job
from ..link import Link
from ..messages import Message
from ..output.lines import Lines
from ..readings import Reading
from ..waiting import Changes, background, now
from . import leftovers, streams
from .commands import CommandServer
from .pod_reading import PodReader, Wrapped
from .probe_folder import ProbeFolder
from .probed import ProbedProcesses, Wrapper
from .process_table import Process, ProcessTable, send_signal
from .processes import Processes, only_wait, signal_targets, terminate
from .shared_memory import SharedMemory

_PROBE_SECONDS = 1.0
_DUMP_SECONDS = 5.0
_MAX_DUMP = 256 * 1024
_LINGER_SECONDS = 5.0
"""How long leftovers may go on after the ranks, and then again after SIGTERM."""


class _Rank:
    def __init__(self, label: str, pid: int, wrapper: int, output: str) -> None:
        self.label = label
        self.pid = pid
        self.wrapper = wrapper
        self.output = output
        self.is_running = True
        self.exit_memory_bytes = 0
        self.has_printed = False
        """Since the last reading."""
        self.is_current = True
        """It belongs to a run that has not been killed."""
        self.dump: bytes | None = None
        """Its output since we asked for its stack."""


class RealPrograms:
    def __init__(self, job: Job, processes: Processes, argv: Sequence[str]) -> None:
        self._job = job
        self._processes = processes
        self._argv = argv
        self._changes = Changes()
        self._commands = CommandServer(processes)
        self._ranks: list[_Rank] = []
        """Those whose output has not ended."""
        self._by_wrapper: dict[int, _Rank] = {}
        """All of this run."""
        self._reported: set[str] = set()
        self._probe_folder = ProbeFolder(job.folder)
        self._frozen: dict[_Rank, int] = {}
        """The Python process of each rank that has one."""
        self._launcher: int | None = None
        self._shared_memory: SharedMemory | None = None
        self._has_stopped_leftovers = False

    async def listen(self, observer: RankObserver) -> None:
        def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            background(self._serve_rank(reader, writer))

        self._observer = observer
        # On a full disk the ranks run without the probe.
        with contextlib.suppress(OSError):
            self._probe_folder.create(inspects_ranks=self._job.inspects_ranks)
            if self._job.needs_proof or any(role.start == PER_POD for role in self._job.roles):
                self._probe_folder.add_scripts(for_python=self._job.replaces_python_path)
        self._forget_probes()
        if self._job.inspects_ranks:
            background(self._read_probes())
        self._server = await asyncio.start_unix_server(serve, f"{self._job.folder}/ranks.socket")

    def _forget_probes(self) -> None:
        self._by_wrapper = {}
        self._probed = ProbedProcesses(
            self._probe_folder.reports, self._job.secret_mounts, self._wrapper_of, self._observer.probed
        )
        self._reader = PodReader(self._probed)

    def _wrapper_of(self, pid: int) -> Wrapper | None:
        rank = self._by_wrapper.get(pid)
        return Wrapper(rank.label, rank.pid, rank.output, rank.is_running) if rank else None

    async def _read_probes(self) -> None:
        while True:
            await self._changes.until(lambda: self._ranks)
            await asyncio.sleep(_PROBE_SECONDS)
            self._probed.read()

    def sample(self, pod: str) -> Sample:
        probed = self._probed
        probed.read()
        table = ProcessTable.read()
        processes = self._processes.of_program(table, self._wrappers())
        is_settled = only_wait(table, processes, probed.at_rendezvous(), probed.waiting_for_children())
        return Sample(probed.places(pod), is_settled)

    def measure(self) -> Reading:
        wrapped = {}
        for pid, rank in self._by_wrapper.items():
            wrapped[pid] = Wrapped(rank.label, rank.is_running, rank.exit_memory_bytes, rank.has_printed)
            rank.has_printed = False
        self._probed.read()
        table = ProcessTable.read()
        return self._reader.read(wrapped, table, self._processes.of_program(table, self._wrappers()))

    def begin(self, restarts: int, *, owns_shared_memory: bool) -> None:
        self._reported.clear()
        self._shared_memory = SharedMemory() if owns_shared_memory else None
        self._export("AIRFLOW_MPI_RESTART", restarts)

    def set_size(self, ranks: int) -> None:
        self._export("AIRFLOW_MPI_NP", ranks)

    def _export(self, name: str, number: int) -> None:
        self._processes.environment[name.encode()] = b"%d" % number
        # A session through sshd takes its environment from this file.
        with open(f"{self._job.folder}/environment", "a") as file:
            file.write(f"export {name}={number}\n")

    async def run_ranks(self, ranks: Sequence[RankStart]) -> None:
        await asyncio.gather(*map(self._run_rank, ranks))
        ended_at = now()
        while not await self._changes.until(lambda: not self._ranks, 1):
            if now() > ended_at + 3 * _LINGER_SECONDS:
                return
            self._stop_leftovers(ProcessTable.read(), [], now() - ended_at)

    async def _run_rank(self, start: RankStart) -> None:
        defaults = {os.fsencode(name): os.fsencode(text) for name, text in start.defaults.items()}
        fixed = {os.fsencode(name): os.fsencode(text) for name, text in start.variables.items()}
        variables = {**defaults, **self._processes.environment, **fixed}
        agent = [sys.executable, "-I", "-S", sys.argv[0]]
        argv = [*agent, "rank", self._job.folder, start.label, *self._argv]
        pid, ended = self._processes.start(argv, variables=variables)
        code = await asyncio.shield(ended)
        if start.label not in self._reported:
            # The wrapper itself has been killed, as it can be for lack of memory.
            await self._observer.rank_exited(start.label, pid, code or 1)

    async def host_ranks(self) -> None:
        """While we know of no rank that runs, mpirun may be waiting for what the ranks have left behind."""
        while True:
            await self._changes.until(lambda: not self._running())
            busy_at = now()
            while not await self._changes.until(self._running, 1):
                table = ProcessTable.read()
                processes = self._processes.of_program(table, self._wrappers())
                if daemons := leftovers.idle_daemons(table, processes):
                    self._stop_leftovers(table, daemons, now() - busy_at)
                else:
                    busy_at = now()
                    self._has_stopped_leftovers = False

    def _stop_leftovers(self, table: ProcessTable, daemons: Sequence[Process], idle_seconds: float) -> None:
        if idle_seconds < _LINGER_SECONDS:
            return
        orphans = [each for each in self._processes.of_program(table) if self._processes.is_orphan(each)]
        found = leftovers.holding_output(orphans, daemons)
        if found and not self._has_stopped_leftovers:
            self._has_stopped_leftovers = True
            self._observer.leftovers_stopped()
        for process in found:
            send_signal(process.pid, signal.SIGKILL if idle_seconds > 2 * _LINGER_SECONDS else signal.SIGTERM)

    async def run_launcher(self, printed: Callable[[bytes], Awaitable[None]]) -> int:
        reader, writer = os.pipe()
        self._launcher, ended = self._processes.start(self._argv, (None, writer, writer))
        os.close(writer)
        lines = Lines(b"")
        copying = background(_copy_lines(reader, lines, printed))
        try:
            code = await asyncio.shield(ended)
            # Something that the launcher has left behind may hold its output open.
            await asyncio.wait([copying], timeout=0.5)
            await printed(b"")
            await asyncio.wait([copying], timeout=0.1)
        finally:
            copying.cancel()
            await asyncio.wait([copying])
            os.close(reader)
        await printed(lines.close())
        return code

    def pause_launcher(self) -> None:
        self._signal_launcher(signal.SIGSTOP)

    def resume_launcher(self) -> None:
        self._signal_launcher(signal.SIGCONT)

    def _signal_launcher(self, number: signal.Signals) -> None:
        table = ProcessTable.read()
        if self._launcher in table.by_pid:
            for process in (table.by_pid[self._launcher], *table.below(self._launcher)):
                # Hydra's proxy goes on, since it serves the ranks in this pod.
                if process.is_mpi_daemon and "proxy" not in process.name:
                    send_signal(process.pid, number)

    async def terminate_launcher(self) -> None:
        table = ProcessTable.read()
        if self._launcher not in table.by_pid:
            return
        targets = list(signal_targets(table, table.by_pid[self._launcher], is_program=True))
        # mpirun has nothing to save once its ranks have gone, and may wait for a lost worker for ever.
        is_mpirun = any(process.is_mpi_daemon for process in targets)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(terminate(targets), 0.1 if is_mpirun else None)

    async def terminate_launched(self) -> None:
        self._probed.read()
        table = ProcessTable.read()
        running = self._running()
        has_program = any(not rank.label.isdigit() for rank in running)
        wrapped = [rank.pid for rank in running if has_program and rank.label.isdigit()]
        ranks = [
            table.by_pid[pid]
            for pid in wrapped + self._probed.launched_without_wrapper()
            if pid in table.by_pid
        ]
        await terminate([each for rank in ranks for each in signal_targets(table, rank, is_program=True)])

    async def terminate(self) -> None:
        """Ranks get the signal from us, since mpirun would kill them a second after its own SIGTERM."""
        table = ProcessTable.read()
        processes = self._processes.of_program(table, self._wrappers())
        pids = {process.pid for process in processes}
        roots = (process for process in processes if process.parent not in pids)
        await terminate([each for root in roots for each in signal_targets(table, root, is_program=False)])

    async def kill(self) -> bool:
        # The wrappers get a moment to pass on their ranks' last lines.
        for rank in self._running():
            send_signal(rank.pid, signal.SIGKILL)
        await self._changes.until(lambda: not self._running(), 1)
        has_ended = await self._processes.kill_all(self._wrappers())
        for rank in self._ranks:
            rank.is_current = False
        self._ranks = []
        self._forget_probes()
        self._has_stopped_leftovers = False
        self._commands.close_all()
        if self._shared_memory and has_ended:
            self._shared_memory.clean(self._processes.of_others(ProcessTable.read()))
        return has_ended

    def freeze(self) -> None:
        """Once one rank has been aborted the others would fail, and leave the place where they wait."""
        from . import stacks

        table = ProcessTable.read()
        self._frozen = {}
        for rank in self._running():
            pid = stacks.python_at_or_below(table, rank.pid) if rank.label.isdigit() else None
            if pid and send_signal(pid, signal.SIGSTOP):
                self._frozen[rank] = pid

    async def stacks(self) -> dict[str, list[Frame]]:
        from .secret_files import SecretFiles
        from .stacks import Target

        found: dict[str, list[Frame]] = {rank.label: [] for rank in self._running() if rank.label.isdigit()}
        targets = {}
        for rank, pid in self._frozen.items():
            with contextlib.suppress(OSError):
                targets[rank] = Target(pid)
                rank.dump = b""
                targets[rank].abort()
        await self._changes.until(lambda: not any(rank.is_running for rank in targets), _DUMP_SECONDS)
        secret_files = SecretFiles(self._job.secret_mounts)
        for rank, target in targets.items():
            found[rank.label] = target.stack(rank.dump or b"", secret_files)
        return found

    def handle_command(self, link: Link, message: Message) -> None:
        self._commands.handle(link, message)

    def _running(self) -> list[_Rank]:
        return [rank for rank in self._ranks if rank.is_running]

    def _wrappers(self) -> list[int]:
        return [rank.wrapper for rank in self._ranks]

    async def _serve_rank(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        parser = frames.Parser()
        rank = _Rank("", 0, 0, "")
        with contextlib.suppress(OSError, frames.MessageError), contextlib.closing(writer):
            while data := await reader.read(streams.CHUNK):
                for header, payload in parser.feed(data):
                    if header["kind"] == "started":
                        rank = _Rank(header["label"], header["pid"], header["wrapper"], header["output"])
                        self._ranks.append(rank)
                        self._by_wrapper[rank.wrapper] = rank
                        self._observer.rank_started(rank.label, rank.pid)
                        self._changes.notify()
                    elif header["kind"] == "exited":
                        rank.exit_memory_bytes = header["memory"]
                        await self._rank_exited(rank, header["code"])
                        writer.write(b"\n")
                    elif rank.dump is None:
                        rank.has_printed = True
                        await self._observer.rank_printed(rank.label, payload)
                    else:
                        rank.dump = (rank.dump + payload)[-_MAX_DUMP:]
        if rank in self._ranks:
            self._ranks.remove(rank)
        self._changes.notify()

    async def _rank_exited(self, rank: _Rank, code: int | None) -> None:
        if rank.is_current:
            self._probed.read()
            if code == 0 and self._probed.hides_crash(rank.wrapper):
                code = 1
        rank.is_running = False
        self._changes.notify()
        if rank.is_current:
            self._reported.add(rank.label)
            # A rank whose stack we have taken has died of that.
            await self._observer.rank_exited(rank.label, rank.pid, code if rank.dump is None else None)


async def _copy_lines(reader: int, lines: Lines, printed: Callable[[bytes], Awaitable[None]]) -> None:
    while data := await streams.read(reader):
        text = lines.feed(data, now())
        if lines.is_due(now()):
            await printed(text + lines.unfinished(now()))
        elif text:
            await printed(text)
