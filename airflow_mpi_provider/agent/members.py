"""The lead's view of the job's pods: who has dialled in, who has gone, and the commands that run there."""

from __future__ import annotations

import array
import asyncio
import contextlib
import itertools
import os
import socket
from typing import Any, Callable

from . import commands, streams, tls
from .job import LOST_SILENCE, Job
from .link import Connection, Link
from .messages import Fields, MessageError, Parser, encode
from .pod import Pod
from .processes import Changes, background


class Member:
    def __init__(self, name: str, pod: str, receiver: Callable[[Member, Fields, bytes], None]) -> None:
        self.name, self.pod = name, pod
        self.link = Link(lambda fields, payload: receiver(self, fields, payload))
        self.worker = ""
        self.terminating = self.lost = self.succeeded = False
        """The last is true when another pod has taken its name."""
        self.answers: dict[str, Any] = {}


class Members:
    def __init__(
        self, job: Job, address: str, changes: Changes, receiver: Callable[[Member, Fields, bytes], None]
    ) -> None:
        self.workers: dict[str, Member] = {}
        self.own = Member(job.groups[0][0], os.environ["AIRFLOW_MPI_POD"], self._receive)
        self.farewell: Fields | None = None
        self._job, self._address, self._changes, self._receiver = job, address, changes, receiver
        self._expected, self._id = job.workers, os.urandom(8).hex()
        self.count = len(self._expected)
        self._commands: dict[str, commands.Streams] = {}
        self._codes: dict[str, int] = {}
        self._names = map(str, itertools.count())

    async def listen(self, pod: Pod) -> None:
        job, loop = self._job, asyncio.get_running_loop()
        for link, end in zip((self.own.link, pod.link), socket.socketpair()):
            link.attach((await loop.create_connection(lambda: Connection(lambda *_: None), sock=end))[1])
        if self._expected:
            listener = tls.Listener(
                self._address, job.port, tls.context(job.key_file, server=True), self._admit
            )
            background(listener.serve(self.count))
        callers = socket.socket(socket.AF_UNIX)
        callers.bind(f"{job.folder}/rsh.socket")
        callers.listen(4096)
        callers.setblocking(False)
        background(self._accept_callers(callers))
        background(self._tick(pod))

    @property
    def all(self) -> list[Member]:
        """In the order of their ranks."""
        return [self.own, *(self.workers[name] for name in self._expected if name in self.workers)]

    @property
    def missing(self) -> list[str]:
        return [name for name in self._expected if name not in self.workers]

    @property
    def leaving(self) -> list[Member]:
        return [member for member in self.workers.values() if member.lost or member.terminating]

    async def ask(self, about: str, seconds: float | None = None) -> list[Any]:
        """Have every pod do something. Returns when each has, or is lost, or the time is up."""
        asked = self.all
        for member in asked:
            member.answers.pop(about, None)
            member.link.send("ask", about=about)
        await self._changes.until(lambda: all(each.lost or about in each.answers for each in asked), seconds)
        return [member.answers[about] for member in asked if about in member.answers]

    def dismiss(self, member: Member) -> None:
        """Make room for another pod of its name."""
        member.link.send("bye", words="replaced", final=True)
        member.lost = True
        del self.workers[member.name]

    async def say_goodbye(self, final: bool) -> None:
        self.farewell = {"words": "released", "final": final}
        for member in self.workers.values():
            member.link.send("bye", **self.farewell)
        for _ in range(200):
            if not any(member.link.is_connected and not member.lost for member in self.workers.values()):
                return
            await asyncio.sleep(0.02)

    async def _tick(self, pod: Pod) -> None:
        while True:
            await asyncio.sleep(1)
            pod.link.tick()
            for member in self.all:
                member.link.tick()
                member.lost |= member is not self.own and member.link.silence > LOST_SILENCE
            self._changes.notify()

    def _admit(self, connection: Connection, hello: Fields) -> None:
        name = hello.get("name")
        if name not in self._expected:
            connection.abort()
            return
        member = self.workers.get(name)
        returning = member is not None and member.worker == hello["worker"] and not member.lost
        if member and not returning and not member.link.is_connected and not hello["lead"]:
            # Its successor is here, and may come in once the ranks have been stopped.
            member.lost = member.succeeded = True
            connection.abort()
            self._changes.notify()
            return
        wanted = returning or (member is None and not hello["lead"] and not self.farewell)
        refusal = None if wanted else self.farewell or {"words": "replaced", "final": True}
        connection.write(encode({"kind": "welcome", "lead": self._id, "refusal": refusal}))
        if not wanted:
            connection.receiver = lambda *_: None
            return
        if member is None:
            member = self.workers[name] = Member(name, hello["pod"], self._receive)
            member.worker = hello["worker"]
        member.link.attach(connection)
        self._changes.notify()

    def _receive(self, member: Member, fields: Fields, payload: bytes) -> None:
        kind = fields["kind"]
        if member.lost:
            return
        if kind == "data" and fields["stream"] != "output":
            commands.deliver(self._commands, fields["stream"], payload)
            return
        if kind == "ran":
            self._codes[fields["name"]] = fields["code"]
        elif kind == "answer":
            member.answers[fields["about"]] = fields["value"]
        elif kind == "terminating":
            member.terminating = True
        else:
            self._receiver(member, fields, payload)
        if kind != "data":
            self._changes.notify()

    async def _accept_callers(self, callers: socket.socket) -> None:
        while True:
            caller, _ = await asyncio.get_running_loop().sock_accept(callers)
            background(self._serve_caller(caller))

    async def _serve_caller(self, caller: socket.socket) -> None:
        """The other end is `rsh`."""
        with caller, contextlib.suppress(OSError, MessageError):
            await streams.ready(caller.fileno())
            data, attached, _, _ = caller.recvmsg(1, socket.CMSG_SPACE(12), socket.MSG_CMSG_CLOEXEC)
            descriptors, parser = array.array("i", attached[0][2] if attached else b""), Parser()
            while not (found := parser.feed(data)) and data:
                data = await streams.read(caller.fileno())
            host = found[0][0]["host"] if found else ""
            member = self.workers.get(host.partition(".")[0][len(self._job.name) + 1 :])
            if member and len(descriptors) == 3:
                code = await self._run(member, found[0][1], descriptors.tolist(), caller)
                caller.send(b"%d\n" % code)
                return
            for descriptor in descriptors[2:]:
                await streams.write(
                    descriptor, f"airflow-mpi: {host} is not one of this job's workers\n".encode()
                )
            for descriptor in descriptors:
                os.close(descriptor)

    async def _run(
        self, member: Member, command: bytes, descriptors: list[int], caller: socket.socket
    ) -> int:
        name, (stdin, stdout, stderr) = next(self._names), descriptors
        member.link.send("run", command, name=name, caller=self._address)
        copies = self._commands[name] = commands.Streams(
            member.link, name, {0: stdin}, {1: stdout, 2: stderr}
        )

        async def result() -> int:
            await copies.written()
            await self._changes.until(lambda: name in self._codes)
            return self._codes.pop(name)

        ended, hung_up = background(result()), background(streams.ready(caller.fileno()))
        await asyncio.wait([ended, hung_up], return_when=asyncio.FIRST_COMPLETED)
        code = ended.result() if ended.done() else 255
        ended.cancel()
        hung_up.cancel()
        await asyncio.wait([hung_up])
        self._commands.pop(name).close()
        member.link.send("close", name=name)
        return code
