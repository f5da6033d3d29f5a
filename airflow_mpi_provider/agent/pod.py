"""One pod's part in a run, as the lead directs it. The lead's own pod has one of these too."""

from __future__ import annotations

import asyncio
from typing import Any, Mapping

from . import culprits, frames, messages
from .console import Console
from .events import Saves, Tally
from .facts import Process
from .host import Host, RankStart
from .job import BY_LAUNCHER, PER_RANK, Job
from .link import Link
from .messages import Answer, Ask, Begin, Data, Message, Release
from .output.lines import untagged
from .reading_sender import ReadingSender
from .waiting import background

_MAX_ANSWER_BYTES = frames.MAX_BYTES - 1024


class Pod:
    def __init__(self, job: Job, host: Host, console: Console) -> None:
        self.link = Link(self.receive)
        self.tally = Tally(job.budget.restarts, job.budget.uncounted)
        self.position = ""
        """The name of the position that it had in its last run."""
        self.has_run = False
        """A run has begun here, and its processes have not been killed."""
        self._job = job
        self._role_decides = True
        self._has_lead = True
        self._holds_exits = True
        """A launcher learns of a rank's exit only when the lead allows it."""
        self._host = host
        self._programs = host.programs
        self._console = console
        self._releases: dict[int, asyncio.Event] = {}
        self._running: asyncio.Future[None] | None = None
        self._draining: asyncio.Future[None] | None = None
        self._readings: ReadingSender | None = None
        self._pids: set[int] = set()
        """Of the ranks and programs that run."""

    async def listen(self) -> None:
        await self._programs.listen(self)

    def receive(self, message: Message) -> None:
        if isinstance(message, Begin):
            self._begin(message)
        elif isinstance(message, Release):
            if message.pid in self._releases:
                self._releases.pop(message.pid).set()
        elif isinstance(message, Ask):
            background(self._answer(self.link, message))
        elif isinstance(message, messages.Saved):
            self.tally = self.tally._replace(saves=Saves.NEW)
        else:
            self._programs.handle_command(self.link, message)

    @property
    def is_drained(self) -> bool:
        return self._draining is not None and self._draining.done()

    @property
    def may_outlast_job(self) -> bool:
        """The job can succeed while the program here still runs."""
        return self.has_run and not self._role_decides

    async def run_to_end(self) -> None:
        """Let the program go on now that the lead has gone, and return when it has ended."""
        self._has_lead = False
        self._stop_readings()
        self._release_all()
        if self._running:
            await asyncio.wait([self._running])

    async def drain(self) -> None:
        """Send SIGTERM to the ranks, once in a run, and return when they have ended."""
        if self._draining is None:
            self._draining = background(self._terminate())
        await asyncio.wait([self._draining])

    async def _terminate(self) -> None:
        """A launcher in this pod gets its signal last. Some pass none on, and others kill ranks that save."""
        if not self._job.has_launcher:
            await self._programs.terminate_launched()
            self._holds_exits = False
            self._release_all()
        await self._programs.terminate()

    async def kill(self) -> bool:
        """Returns False if a process has not ended."""
        self.has_run = False
        self._stop_readings()
        self._cancel_work_on_volume()
        for task in (self._running, self._draining):
            if task:
                task.cancel()
        self._running = None
        self._draining = None
        has_ended = await self._programs.kill()
        self._release_all()
        return has_ended

    def _cancel_work_on_volume(self) -> None:
        """Ranks may be about to start, and a save of theirs must not be taken for an incomplete one."""
        if self._host.volume:
            self._host.volume.cancel()

    def _send_reading(self) -> None:
        if self._readings:
            self._readings.send_reading()

    def _stop_readings(self) -> None:
        if self._readings:
            self._readings.close()
        self._readings = None

    def _release_all(self) -> None:
        while self._releases:
            self._releases.popitem()[1].set()

    def rank_started(self, label: str, pid: int) -> None:
        self._pids.add(pid)
        self.link.send(messages.RankStarted(label, pid))

    async def rank_printed(self, label: str, text: bytes) -> None:
        if self._job.prints_in_pods:
            self._console.print(untagged(text, label))
            await self._console.flush()
        if self._has_lead:
            await self.link.push(Data(messages.OUTPUT, label, text))

    async def rank_exited(self, label: str, pid: int, code: int | None) -> None:
        if not self._has_lead:
            return
        self._pids.discard(pid)
        # The verdict needs the last metrics of a program that has ended, and the memory of a killed rank.
        if not self._pids or culprits.signal_of(code) == culprits.SIGKILL:
            self._send_reading()
        released = self._releases[pid] = asyncio.Event()
        self.link.send(messages.RankExited(label, pid, code))
        if self._holds_exits:
            await released.wait()

    def probed(self, process: Process) -> None:
        if self._has_lead:
            self.link.send(messages.Probed(process))

    def leftovers_stopped(self) -> None:
        self.link.send(messages.LeftoversStopped())

    async def _answer(self, link: Link, ask: Ask) -> None:
        task = ask.task
        value: Any = None
        if task == messages.DRAIN:
            await self.drain()
        elif task == messages.KILL:
            value = await self.kill()
        elif task == messages.SAMPLE:
            value = self._programs.sample(self._host.identity.pod).fitting(_MAX_ANSWER_BYTES)
        elif task == messages.MEASURE:
            self._send_reading()
        elif task == messages.FREEZE:
            self._programs.freeze()
        elif task == messages.STACKS:
            value = await self._programs.stacks()
        elif task in (messages.CHECK_BEFORE_START, messages.CHECK_BEFORE_RESTART):
            is_restart = task == messages.CHECK_BEFORE_RESTART
            value = await self._host.gpus.check_before_run(follows_other_ranks=is_restart)
        elif task == messages.CHECK_AFTER_RUN:
            value = await self._host.gpus.check_after_run()
        elif task in messages.ON_VOLUME and self._host.volume:
            value = await self._host.volume.do(task, ask.argument)
        link.send(Answer(task, value))

    def _begin(self, begin: Begin) -> None:
        if begin.is_per_pod:
            self._job = self._job.with_launcher()
        self._cancel_work_on_volume()
        self._holds_exits = True
        role = self._job.roles[begin.role]
        self.tally = Tally(*begin.tally)
        self.position = begin.name
        self.has_run = True
        self._role_decides = role.decides or role.start == BY_LAUNCHER
        self._draining = None
        if self._job.renumbers_workers and self._job.has_launcher:
            self._host.rename_hosts(begin.renamed_hosts)
        if self._job.optional_workers and self._job.has_launcher:
            self._programs.set_size(begin.size)
        self._programs.begin(self.tally.restarts, owns_shared_memory=role.owns_shared_memory)
        self._stop_readings()
        self._pids.clear()
        self._readings = ReadingSender(self._job, role, self._host, self.link.send)
        if role.start == BY_LAUNCHER:
            self._running = background(self._programs.host_ranks())
        else:
            self._running = background(self._run_ranks(begin))

    async def _run_ranks(self, begin: Begin) -> None:
        role = self._job.roles[begin.role]
        starts = []
        for local_rank in range(role.ranks if role.start == PER_RANK else 1):
            values = self._placeholders(begin, local_rank)
            label = str(values["rank"]) if role.start == PER_RANK else begin.name
            starts.append(RankStart(label, _filled(role.variables, values), _filled(role.defaults, values)))
        await self._programs.run_ranks(starts)
        self.link.send(messages.Finished())

    def _placeholders(self, begin: Begin, local_rank: int) -> dict[str, str | int]:
        """The values for a launch plan's templates."""
        host = f"[{begin.address}]" if ":" in begin.address else begin.address
        return {
            "job": self._job.name,
            "restarts": self.tally.restarts,
            "rank": begin.first_rank + local_rank,
            "size": begin.size,
            "local_rank": local_rank,
            "local_size": self._job.roles[begin.role].ranks,
            "pod": begin.pod,
            "pods": begin.pods,
            "index": begin.role_index,
            "address": begin.address,
            "port": begin.port,
            "endpoint": f"{host}:{begin.port}",
            "lead_host": begin.address,
            "lead_port": begin.port,
            "own_address": self._host.identity.address,
            "interface": self._host.identity.interface,
            "without_devices": "" if self._host.identity.has_devices else "true",
        }


def _filled(templates: Mapping[str, str], values: Mapping[str, str | int]) -> dict[str, str]:
    """A variable whose value is not known here stays unset."""
    filled = {name: template.format_map(values) for name, template in templates.items()}
    return {name: text for name, text in filled.items() if text}
