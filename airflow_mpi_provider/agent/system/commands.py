"""The commands that a launcher runs on workers through the agent, in place of ssh."""

from __future__ import annotations

import array
import asyncio
import contextlib
import itertools
import os
import socket
from typing import Awaitable, Callable, Mapping

from .. import frames
from ..host import Reception
from ..job import Job
from ..link import Link
from ..messages import CloseCommand, CommandExited, Data, Message, RunCommand
from ..waiting import background
from . import streams
from .processes import Processes

_SSH_ERROR = 255


class _Streams:
    """Copies one end of a command's streams. The descriptors are given by number, and are closed here."""

    def __init__(self, link: Link, name: str, sources: Mapping[int, int], sinks: Mapping[int, int]) -> None:
        self._link = link
        self._name = name
        self._queues: dict[int, asyncio.Queue[bytes]] = {number: asyncio.Queue() for number in sinks}
        self._sending = [_with_descriptor(self._send, *each) for each in sources.items()]
        self._writing = [_with_descriptor(self._write, *each) for each in sinks.items()]

    def received(self, number: int, data: bytes) -> None:
        self._queues[number].put_nowait(data)

    async def sent(self) -> None:
        await asyncio.wait(self._sending)

    async def written(self) -> None:
        await asyncio.wait(self._writing)

    def close(self) -> None:
        for task in (*self._sending, *self._writing):
            task.cancel()

    async def _send(self, number: int, descriptor: int) -> None:
        while True:
            data = await streams.read(descriptor)
            await self._link.push(Data(f"{self._name}.{number}", "", data))
            if not data:
                return

    async def _write(self, number: int, descriptor: int) -> None:
        while data := await self._queues[number].get():
            await streams.write(descriptor, data)
            self._link.credit(f"{self._name}.{number}", len(data))


def _with_descriptor(
    copy: Callable[[int, int], Awaitable[None]], number: int, descriptor: int
) -> asyncio.Future[None]:
    task = background(copy(number, descriptor))
    task.add_done_callback(lambda _: os.close(descriptor))
    return task


def _deliver(running: Mapping[str, _Streams], data: Data) -> None:
    name, _, number = data.stream.partition(".")
    if name in running:
        running[name].received(int(number), data.payload)


class CommandServer:
    """The worker's end."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._running: dict[str, _Streams] = {}

    def handle(self, link: Link, message: Message) -> None:
        if isinstance(message, Data):
            _deliver(self._running, message)
        elif isinstance(message, RunCommand):
            self._run(link, message)
        elif isinstance(message, CloseCommand) and message.name in self._running:
            self._running.pop(message.name).close()

    def close_all(self) -> None:
        while self._running:
            self._running.popitem()[1].close()

    def _run(self, link: Link, command: RunCommand) -> None:
        stdin, to_stdin = os.pipe()
        from_stdout, stdout = os.pipe()
        from_stderr, stderr = os.pipe()
        argv = ["/bin/sh", "-c", os.fsdecode(command.payload)]
        _, ended = self._processes.start(argv, (stdin, stdout, stderr))
        for descriptor in (stdin, stdout, stderr):
            os.close(descriptor)
        copies = _Streams(link, command.name, {1: from_stdout, 2: from_stderr}, {0: to_stdin})
        self._running[command.name] = copies

        async def report() -> None:
            await copies.sent()
            link.send(CommandExited(command.name, await ended))

        background(report())


class CommandClient:
    """The lead's end. `rsh` calls it through a socket, and hands over its three streams."""

    def __init__(self, job: Job, reception: Reception) -> None:
        self._job = job
        self._reception = reception
        self._running: dict[str, _Streams] = {}
        self._codes: dict[str, asyncio.Future[int]] = {}
        self._names = map(str, itertools.count())
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(f"{job.folder}/rsh.socket")
        self._socket.listen(4096)
        self._socket.setblocking(False)

    async def serve(self) -> None:
        while True:
            caller, _ = await asyncio.get_running_loop().sock_accept(self._socket)
            background(self._serve_caller(caller))

    def handle(self, message: Message) -> None:
        if isinstance(message, Data):
            _deliver(self._running, message)
        elif isinstance(message, CommandExited) and message.name in self._codes:
            self._codes[message.name].set_result(message.code)

    async def _serve_caller(self, caller: socket.socket) -> None:
        with caller, contextlib.suppress(OSError, frames.MessageError):
            await streams.ready(caller.fileno())
            data, attached, _, _ = caller.recvmsg(1, socket.CMSG_SPACE(12), socket.MSG_CMSG_CLOEXEC)
            descriptors = array.array("i", attached[0][2] if attached else b"").tolist()
            host, command = await _read_request(caller, data)
            name = host.partition(".")[0][len(self._job.name) + 1 :]
            link = self._reception.link_to(name)
            if link and len(descriptors) == 3:
                caller.send(b"%d\n" % await self._run(link, command, descriptors, caller))
                return
            for stderr in descriptors[2:]:
                await streams.write(
                    stderr, f"airflow-mpi: {host} is not one of this job's workers\n".encode()
                )
            for descriptor in descriptors:
                os.close(descriptor)

    async def _run(self, link: Link, command: bytes, descriptors: list[int], caller: socket.socket) -> int:
        name = next(self._names)
        stdin, stdout, stderr = descriptors
        link.send(RunCommand(name, command))
        copies = self._running[name] = _Streams(link, name, {0: stdin}, {1: stdout, 2: stderr})
        code = self._codes[name] = asyncio.get_running_loop().create_future()

        async def result() -> int:
            await copies.written()
            return int(await asyncio.shield(code))

        ended = background(result())
        hung_up = background(streams.ready(caller.fileno()))
        await asyncio.wait([ended, hung_up], return_when=asyncio.FIRST_COMPLETED)
        exit_code = ended.result() if ended.done() else _SSH_ERROR
        ended.cancel()
        hung_up.cancel()
        await asyncio.wait([hung_up])
        del self._codes[name]
        self._running.pop(name).close()
        link.send(CloseCommand(name))
        return exit_code


async def _read_request(caller: socket.socket, data: bytes) -> tuple[str, bytes]:
    """The host and the command. Both are empty if the caller hangs up."""
    parser = frames.Parser()
    while data:
        for header, command in parser.feed(data):
            return header["host"], command
        data = await streams.read(caller.fileno())
    return "", b""
