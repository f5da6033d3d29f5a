"""One run of the program, from the start of its ranks to the end of the last of its processes."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import re
import socket
import time
from typing import Callable, NamedTuple, Sequence

from . import hangs, patterns, streams
from .console import Console
from .job import Job
from .lines import Lines
from .members import Member, Members
from .messages import Fields
from .processes import Changes, Processes, background

_SETTLE_SECONDS = 2.0
"""A rank that has raised can take longer to exit than those that it takes with it."""
_ABORT_SECONDS = 30.0
"""Open MPI 5 may hang while it aborts a job whose other ranks were still starting."""
_EARLY_EXIT_SECONDS = 30.0
_PORTS = range(20_000, 30_000)
_OUT_OF_SIGHT = 500
"""Lines after which a rank's last ones are repeated, since a report is made from the end of the log."""


class Failure(NamedTuple):
    label: str
    member: Member
    code: int
    tail: str
    at: float
    line_count: int

    @property
    def who(self) -> str:
        return (
            f"{'rank' if self.label.isdigit() else 'the launcher of'} {self.label} in pod {self.member.pod}"
        )

    def says(self, pattern: str) -> str | None:
        return next((line for line in self.tail.splitlines() if re.search(pattern, line)), None)


class Run:
    def __init__(
        self, job: Job, members: Members, processes: Processes, console: Console, changes: Changes
    ) -> None:
        self.code: int | None = None
        """The program's, once it has ended by itself."""
        self.failures: list[Failure] = []
        """In the order in which the ranks failed."""
        self.stalled = False
        self.hang: str | None = None
        """What the stacks show, if they were taken."""
        self._job, self._members, self._processes = job, members, processes
        self._console, self._changes = console, changes
        self._places: dict[int, Member] = {}
        self._ended: list[int] = []
        self._finished: dict[str, int] = {}
        self._held = False
        """A rank has timed out. mpirun must not hear of it before we have the others' stacks."""
        self._stopping = self._noted_early_exit = False
        self._launcher: asyncio.Future[None] | None = None

    def start(self, argv: Sequence[str], restarts: int, address: str) -> None:
        members, slots = (
            self._members.all,
            {self._members.own.name: self._job.groups[0][2], **self._job.workers},
        )
        self._console.control(f"run {restarts}")
        self._console.alive_at = time.monotonic()
        place: Fields = {"restarts": restarts, "job": self._job.name, "pods": len(members), "first_rank": 0}
        if self._job.ranks:
            port, host = _free_port(address), f"[{address}]" if ":" in address else address
            place.update(size=sum(slots.values()), address=address, port=port, endpoint=f"{host}:{port}")
        for index, member in enumerate(members):
            member.link.send("begin", name=member.name, pod=index, local_size=slots[member.name], **place)
            place["first_rank"] += slots[member.name]
        if not self._job.ranks:
            self._processes.set_variable("AIRFLOW_MPI_RESTART", restarts)
            self._launcher = background(self._launch(argv))

    def receive(self, member: Member, fields: Fields, payload: bytes) -> None:
        kind, label = fields["kind"], fields.get("label", "")
        if kind == "started" and label.isdigit():
            self._places[int(label)] = member
            self._ended = (
                [rank for rank in self._ended if rank != int(label)] if self._job.own_line else self._ended
            )
            self._console.control(f"rank-start {label} {member.pod}")
        elif kind == "leftovers":
            self._console.say(
                f"the ranks in {member.pod} have ended; stopping what they left in the background"
            )
        elif kind == "finished":
            self._finished[member.name] = fields["code"]
            if len(self._finished) == len(self._members.all) or (fields["code"] and not self.failures):
                self.code = next(filter(None, self._finished.values()), 0)
        elif kind == "exited":
            if fields["code"] and not self._stopping and self._failed(member, label, fields["code"], payload):
                self._held = True
                return
            self._ended += [int(label)] if fields["code"] == 0 and label.isdigit() else []
            member.link.send("noted", pid=fields["pid"])

    def _failed(self, member: Member, label: str, code: int, tail: bytes) -> bool:
        """Returns whether it was the first, and had waited for another rank in vain."""
        now = time.monotonic()
        self.failures = [each for each in self.failures if each.at > now - 2 * _ABORT_SECONDS]
        text = tail.decode(errors="replace")
        self.failures.append(Failure(label, member, code, text, now, self._console.line_count))
        if label.isdigit():
            self._console.control(f"rank-exit {label} {member.pod} {code}")
        return label.isdigit() and all(each.says(patterns.TIMED_OUT) for each in self.failures)

    async def watch(self, interrupted: Callable[[], object], restarts_on: Callable[[int], bool]) -> None:
        """Return when the program has ended, or has to be stopped."""
        while True:
            await self._changes.until(lambda: interrupted() or self._held or self._is_over(restarts_on))
            if interrupted() or not (self._held or self.stalled):
                return
            await self._take_stacks()
            if self.stalled or not self._job.own_line:
                return

    def _is_over(self, restarts_on: Callable[[int], bool]) -> bool:
        job, now = self._job, time.monotonic()
        if self.code is not None:
            return True
        if self.failures and not job.own_line:
            waited = now - self.failures[0].at > (_SETTLE_SECONDS if job.ranks else _ABORT_SECONDS)
            return waited or any(restarts_on(failure.code) for failure in self.failures)
        silence = now - self._console.alive_at
        early = self._ended and len(self._ended) < len(self._places)
        if early and silence > _EARLY_EXIT_SECONDS and not self._noted_early_exit:
            self._noted_early_exit = True
            self._console.say(
                f"{hangs.spans(self._ended)} ended, and the others have been silent for {silence:.0f} s. "
                "If they "
                "wait in MPI_Init or a collective, they will wait until a time limit stops the job"
            )
        # With a pod out of reach, silence is no sign of a hang.
        reachable = all(member.link.silence < 5 for member in self._members.workers.values())
        self.stalled = bool(job.stall_limit and silence > job.stall_limit and reachable)
        return self.stalled

    async def _take_stacks(self) -> None:
        await self._members.ask("freeze", 5)
        self._stopping = True
        stacks = {
            int(rank): [hangs.Frame(*frame) for frame in frames]
            for pod in await self._members.ask("stacks", 10)
            for rank, frames in pod.items()
        }
        timed_out = [int(each.label) for each in self.failures if each.label.isdigit()] if self._held else []
        if (stacks or self.stalled) and not any(
            each.link.silence > 5 for each in self._members.workers.values()
        ):
            hang = hangs.judge(stacks, self._ended, timed_out)
            pod = None if hang.rank is None else self._places[hang.rank].pod
            self.hang = hang.finding if pod is None else f"rank {hang.rank} in pod {pod} {hang.finding}"
            self._console.control(f"hang {json.dumps({**hang._asdict(), 'pod': pod})}")
            for line in hang.stacks:
                self._console.say(line)
        if self._job.own_line and not self.stalled:
            self._stopping = False
            for member in self._members.all:
                member.link.send("release")
        self._held = False

    async def stop(self, grace: float) -> None:
        """Give the ranks, and then the launcher, this long after SIGTERM. Then kill what is left."""
        self._stopping, end = True, time.monotonic() + grace
        if grace:
            await self._members.ask("drain", grace)
        if self._launcher and not self._launcher.done() and end > time.monotonic():
            is_mpirun = await self._processes.script("terminate_program")[1] == 0
            await asyncio.wait([self._launcher], timeout=0.1 if is_mpirun else max(0, end - time.monotonic()))
        await self._members.ask("kill")
        if self._launcher:
            await self._launcher
        for failure in self.failures[:4]:
            if self._console.line_count - self.failures[0].line_count > _OUT_OF_SIGHT:
                for line in failure.tail.splitlines():
                    self._console.control(f"again {line}")
                self._console.control(f"rank-exit {failure.label} {failure.member.pod} {failure.code}")

    async def _launch(self, argv: Sequence[str]) -> None:
        reader, writer = os.pipe()
        pid, ended = self._processes.start(argv, (None, writer, writer))
        os.close(writer)
        with open(f"{self._job.folder}/program", "w") as file:
            file.write(f"{pid}\n")
        lines = Lines(b"")
        copying = background(self._copy(reader, lines))
        code = await ended
        # Something that the program left behind may hold its output open.
        await asyncio.wait([copying], timeout=0.5)
        await self._console.written()
        await asyncio.wait([copying], timeout=0.1)
        copying.cancel()
        await asyncio.wait([copying])
        os.close(reader)
        self._console.output(lines.close())
        self.code = self.code if self._stopping else code
        self._changes.notify()

    async def _copy(self, reader: int, lines: Lines) -> None:
        while data := await streams.read(reader):
            now = time.monotonic()
            if text := lines.feed(data, now) + lines.unfinished(now):
                self._console.output(text)
                await self._console.written()


def _free_port(address: str) -> int:
    """Jobs on a node's network share its ports. These lie below those of outgoing connections."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    while True:
        port = _PORTS[int.from_bytes(os.urandom(2), "big") % len(_PORTS)]
        with contextlib.suppress(OSError), socket.create_server((address, port), family=family):
            return port
