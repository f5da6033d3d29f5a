"""One pod's ranks and commands, as the lead directs them. The lead's own pod has one of these too."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import signal
import socket
from typing import Any, Awaitable

from . import commands, streams
from .job import Job
from .link import Link
from .messages import Fields, MessageError, Parser
from .processes import Changes, Processes, background, send_signal
from .secret_files import SecretFiles
from .stacks import Target

_DUMP_SECONDS = 5.0
_MAX_DUMP = 256 * 1024
_LINGER_SECONDS = 5.0
_GET_INTERFACE_ADDRESS = 0x8915


class _Rank:
    def __init__(self, label: str, pid: int) -> None:
        self.label, self.pid = label, pid
        self.runs, self.may_end = True, asyncio.Event()
        self.target: Target | None = None
        self.dump: bytes | None = None
        """Its output since we asked for its stack."""


class Pod:
    def __init__(self, job: Job, processes: Processes) -> None:
        self.link = Link(self.receive)
        self.restarts = job.restarts
        self._job, self._processes, self._changes = job, processes, Changes()
        self._ranks: dict[int, _Rank] = {}
        self._commands: dict[str, commands.Streams] = {}
        self._starting: asyncio.Future[None] | None = None
        self._draining: asyncio.Future[int] | None = None

    async def listen(self) -> None:
        self._server = await asyncio.start_unix_server(
            lambda *ends: background(self._serve_rank(*ends)) and None, f"{self._job.folder}/ranks.socket"
        )

    def receive(self, fields: Fields, payload: bytes) -> None:
        kind = fields["kind"]
        if kind == "data":
            commands.deliver(self._commands, fields["stream"], payload)
        elif kind == "begin":
            self._begin(fields)
        elif kind == "run":
            self._run(fields["name"], os.fsdecode(payload), fields["caller"])
        elif kind == "close" and fields["name"] in self._commands:
            self._commands.pop(fields["name"]).close()
        elif kind == "noted" and fields["pid"] in self._ranks:
            self._ranks[fields["pid"]].may_end.set()
        elif kind == "release":
            for rank in self._ranks.values():
                if not rank.runs:
                    rank.may_end.set()
        elif kind == "ask":
            work = {"drain": self.drain, "kill": self.kill, "freeze": self._freeze, "stacks": self._stacks}
            background(self._answer(fields["about"], work[fields["about"]]()))

    async def drain(self) -> None:
        """Send SIGTERM to the ranks, once, and return when they have ended."""
        self._draining = self._draining or self._processes.script("drain_ranks")[1]
        await asyncio.shield(self._draining)

    async def kill(self) -> None:
        """End every process of the program, after a moment for its last lines."""
        if self._starting:
            self._starting.cancel()
        for rank in self._ranks.values():
            rank.may_end.set()
            if rank.runs:
                send_signal(rank.pid, signal.SIGKILL)
        await self._changes.until(lambda: not any(rank.runs for rank in self._ranks.values()), 1)
        await self._processes.kill_all()
        await self._changes.until(lambda: not self._ranks, 1)
        while self._commands:
            self._commands.popitem()[1].close()
        self._draining = None
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self._job.folder}/stopping")

    async def _answer(self, about: str, work: Awaitable[Any]) -> None:
        self.link.send("answer", about=about, value=await work)

    def _begin(self, fields: Fields) -> None:
        self.restarts = fields["restarts"]
        self._processes.set_variable("AIRFLOW_MPI_RESTART", self.restarts)
        self._starting = background(self._start_ranks(fields) if self._job.ranks else self._end_leftovers())

    async def _start_ranks(self, place: Fields) -> None:
        """``job.ranks`` has the program, and variables whose values are templates for the fields of
        ``begin``."""
        plan, ends, interface = self._job.ranks, [], _interface(os.environ["AIRFLOW_MPI_POD_ADDRESS"])
        for local_rank in range(1 if plan["once_per_pod"] else place["local_size"]):
            rank = place["first_rank"] + local_rank
            values = {**place, "rank": rank, "local_rank": local_rank, "interface": interface}
            variables = {name: text for name, text in plan["defaults"].items() if name not in os.environ}
            words = [
                f"{name}={text.format(**values)}" for name, text in {**variables, **plan["variables"]}.items()
            ]
            words = [word for word in words if not word.endswith("=")]
            label = place["name"] if plan["once_per_pod"] else rank
            ends.append(
                self._processes.start(
                    ["env", *words, f"AIRFLOW_MPI_RANK={label}", f"{self._job.scripts}/rank.sh"]
                )[1]
            )
        codes = [await asyncio.shield(end) for end in ends]
        await self._changes.until(lambda: not self._ranks, _LINGER_SECONDS)
        self.link.send("finished", code=next(filter(None, codes), 0))

    async def _end_leftovers(self) -> None:
        """While we know of no rank that runs, mpirun may be waiting for what the ranks have left behind."""
        while True:
            await self._changes.until(lambda: not self._running())
            await asyncio.sleep(1)
            if self._running():
                continue
            reader, writer = os.pipe()
            pid, _ = self._processes.script("while sleep 1; do ! end_leftovers || echo; done", writer)
            os.close(writer)
            telling = background(self._tell_leftovers(reader))
            try:
                await self._changes.until(self._running)
            finally:
                send_signal(-pid, signal.SIGKILL)
                await asyncio.wait([telling])

    async def _tell_leftovers(self, reader: int) -> None:
        while await streams.read(reader):
            self.link.send("leftovers")
        os.close(reader)

    def _running(self) -> list[_Rank]:
        return [rank for rank in self._ranks.values() if rank.runs]

    def _run(self, name: str, command: str, caller: str) -> None:
        (stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr) = os.pipe(), os.pipe(), os.pipe()
        argv = ["/bin/sh", f"{self._job.scripts}/session.sh", command, caller]
        _, ended = self._processes.start(argv, (stdin, stdout, stderr))
        for descriptor in (stdin, stdout, stderr):
            os.close(descriptor)
        copies = commands.Streams(self.link, name, {1: from_stdout, 2: from_stderr}, {0: to_stdin})
        self._commands[name] = copies

        async def report() -> None:
            await copies.sent()
            self.link.send("ran", name=name, code=await ended)

        background(report())

    async def _serve_rank(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        parser, rank = Parser(), _Rank("", 0)
        with contextlib.suppress(OSError, MessageError), contextlib.closing(writer):
            while data := await reader.read(streams.CHUNK):
                for fields, payload in parser.feed(data):
                    if fields["kind"] == "started":
                        rank = self._ranks[fields["pid"]] = _Rank(fields["label"], fields["pid"])
                        self.link.send("started", label=rank.label, host=os.uname().nodename)
                    elif fields["kind"] == "exited":
                        await self._exited(rank, fields["code"], payload)
                        writer.write(b"\n")
                    elif rank.dump is None:
                        await self.link.push("output", payload)
                    else:
                        rank.dump = (rank.dump + payload)[-_MAX_DUMP:]
                    self._changes.notify()
        self._ranks.pop(rank.pid, None)
        self._changes.notify()

    async def _exited(self, rank: _Rank, code: int | None, tail: bytes) -> None:
        rank.runs = False
        self._changes.notify()
        if rank.dump is None:
            self.link.send("exited", tail if code else b"", label=rank.label, code=code, pid=rank.pid)
        await rank.may_end.wait()

    async def _freeze(self) -> None:
        """Once one rank has been aborted the others would fail, and leave the place where they wait."""
        for rank in self._running():
            rank.target = Target.below(rank.pid) if rank.label.isdigit() else None
            if rank.target:
                send_signal(rank.target.pid, signal.SIGSTOP)

    async def _stacks(self) -> dict[str, Any]:
        ranks = [rank for rank in self._running() if rank.label.isdigit()]
        for rank in ranks:
            if rank.target:
                rank.dump = b""
                rank.target.abort()
        await self._changes.until(lambda: not any(rank.runs and rank.target for rank in ranks), _DUMP_SECONDS)
        secret_files = SecretFiles(self._job.secret_mounts)
        return {
            rank.label: rank.target.stack(rank.dump or b"", secret_files) if rank.target else []
            for rank in ranks
        }


def _interface(address: str) -> str:
    """The network interface that has the pod's address. Empty if that is one of IPv6."""
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, name.encode().ljust(256, b"\0"))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return ""
