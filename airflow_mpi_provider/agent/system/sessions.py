"""The lead's calls to workers that are reached by SSH or ``kubectl exec``.

Each call runs hold.sh, which proves that the launcher will reach that worker too. A worker with Python is
given the lead's address, and dials it like any other. A worker without Python is directed through the call,
which then stays open.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from typing import Callable, Mapping

from .. import messages
from ..facts import Sample
from ..gpus import Health
from ..host import Reception
from ..job import Job
from ..link import Link
from ..messages import Answer, Ask, Bye, Message, Terminating
from ..waiting import background, now
from . import names, streams
from .processes import Processes

_DIAL_SECONDS = 10.0
"""How long a worker that has been given the address gets to call, before it is given it again."""
_EMPTY_ANSWERS = {
    messages.STACKS: {},
    messages.SAMPLE: Sample(),
    messages.CHECK_BEFORE_START: Health(),
    messages.CHECK_BEFORE_RESTART: Health(),
    messages.CHECK_AFTER_RUN: Health(),
}


class Sessions:
    def __init__(
        self, job: Job, processes: Processes, reception: Reception, hosts: Mapping[str, str], address: str
    ) -> None:
        """:param hosts: each worker's entry in the hostfile, by the name of its position."""
        self.errors: dict[str, str] = {}
        """What the last failed call to each worker has said."""
        self._job = job
        self._processes = processes
        self._reception = reception
        self._hosts = hosts
        self._address = address

    def start(self) -> None:
        for name in self._hosts:
            background(self._keep_calling(name))

    async def _keep_calling(self, name: str) -> None:
        plain = _PlainWorker(name, self._reception)
        began_at = now()
        failed_calls = 0
        while not plain.has_ended:
            if not self._reception.needs_worker(name) and not plain.has_joined:
                await asyncio.sleep(max(1, len(self._hosts) / 50))
                continue
            if not self._job.by_kubectl:
                await self._choose_address(self._hosts[name], failed_calls)
            if await self._call(name, plain):
                deadline = now() + _DIAL_SECONDS
                while now() < deadline and self._reception.needs_worker(name):
                    await asyncio.sleep(0.5)
            else:
                failed_calls += 1
            # A call by kubectl also ends when the API server restarts, which says nothing about the worker.
            if plain.has_joined and not self._job.by_kubectl:
                plain.lose()
                plain = _PlainWorker(name, self._reception) if self._job.elastic else plain
            is_eager = (now() - began_at) * len(self._hosts) < 60
            await asyncio.sleep(0.1 if is_eager else 1)

    async def _choose_address(self, host: str, failed_calls: int) -> None:
        """Tell our ssh which of the name's addresses to use, for this call and then for the launcher's.

        A pod on a dead node keeps its address under that name, beside the address of its successor.
        """
        name = host if "." in host else f"{host}.{self._job.domain}"
        await names.wait_for([name], len(self._hosts))
        with contextlib.suppress(OSError):
            found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
            family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
            addresses = sorted(str(each[4][0]) for each in found if each[0] == family)
            with open(f"{self._job.folder}/address.{name.partition('.')[0]}", "w") as file:
                file.write(f"{addresses[failed_calls % len(addresses)]}\n" if addresses else "")

    async def _call(self, name: str, plain: _PlainWorker) -> bool:
        """Returns when the call has ended, and says whether the worker has the agent."""
        host = self._hosts[name]
        command = f"exec /bin/sh {self._job.scripts}/hold.sh {name} {self._address}"
        argv = [f"{self._job.scripts}/bin/ssh", "-o", "ConnectionAttempts=1", host, command]
        ours, theirs = socket.socketpair()
        with theirs:
            self._processes.start(argv, [theirs.fileno()] * 3, outlasts_run=True)
        has_agent = False
        with ours:
            plain.session = ours
            rest = b""
            while data := await streams.read(ours.fileno()):
                *lines, rest = (rest + data).split(b"\n")
                for line in (os.fsdecode(each).strip() for each in lines):
                    has_agent |= line == "agent"
                    if line != "agent" and not plain.heard(line):
                        self.errors[name] = line[:300]
        return has_agent


class _PlainWorker:
    """Speaks to the lead for a worker without the agent. hold.sh describes the words of its session."""

    def __init__(self, name: str, reception: Reception) -> None:
        self.session: socket.socket | None = None
        self.has_ended = False
        self._name = name
        self._reception = reception
        self._link = Link(self._receive)
        self._report_loss: Callable[[], None] | None = None

    @property
    def has_joined(self) -> bool:
        return self._report_loss is not None

    def lose(self) -> None:
        self.has_ended = True
        if self._report_loss:
            self._report_loss()

    def heard(self, word: str) -> bool:
        """Returns whether it was one of hold.sh's words."""
        if word == "ready":
            self._report_loss = self._report_loss or self._reception.admit_plain(self._name, self._link)
        elif word == "terminated":
            self._link.send(Terminating())
        elif word == "drained":
            self._link.send(Answer(messages.DRAIN, None))
        elif word == "bye":
            self.lose()
        else:
            return False
        return True

    def _receive(self, message: Message) -> None:
        if isinstance(message, Bye):
            self._say("released" if message.is_final else "retried")
        elif isinstance(message, Ask) and message.task == messages.DRAIN:
            self._say("stop")
        elif isinstance(message, Ask):
            self._link.send(Answer(message.task, _EMPTY_ANSWERS.get(message.task, True)))

    def _say(self, word: str) -> None:
        with contextlib.suppress(OSError):
            if self.session:
                self.session.send(f"{word}\n".encode())
