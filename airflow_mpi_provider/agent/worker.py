"""``worker JOB.json``: dials the lead, and hosts its ranks until it has ended for good."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import sys
import time

from . import names, tls
from .job import FENCE_SILENCE, LEAD_LOST_SILENCE, Job
from .link import Connection, Link
from .messages import Fields, encode
from .pod import Pod
from .processes import Changes, Processes, background

_REDIAL_SECONDS = 5.0
"""After this silence a new connection is quicker than TCP's next try on the old one."""
_ANSWER_SECONDS = 3.0
_SIGTERM_EXIT = 143


class Worker:
    def __init__(self, job: Job, name: str, pod_name: str) -> None:
        self._job, self._changes, self._processes = job, Changes(), Processes(job)
        self._hello = {"kind": "hello", "name": name, "pod": pod_name, "worker": os.urandom(8).hex()}
        self._pod = Pod(job, self._processes)
        self._tls = tls.context(job.key_file, server=False)
        self._lead: str | None = None
        """Tells one try of the lead from the next."""
        self._former_lead: str | None = None
        """It has said goodbye, but answers for as long as it writes its log."""
        self._farewell: Fields | None = None
        self._address, self._why = "", "no answer yet"
        self._terminating = False

    async def run(self) -> int:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._terminate)
        await self._pod.listen()
        words = await self._serve()
        if self._job.keeps_workers and words != "replaced":
            await self._changes.until(lambda: self._terminating)
        self._job.last_words("terminated" if self._terminating else words, self._pod.restarts)
        return _SIGTERM_EXIT if self._terminating else 0

    async def _serve(self) -> str:
        """Returns the termination message."""
        job, words = self._job, ""
        for _ in range(job.backoff_limit + 1):
            self._lead = self._farewell = None
            self._pod.link = link = Link(self._receive)
            dialling = background(self._dial())
            if not await self._changes.until(lambda: self._lead or self._terminating, job.patience or None):
                print(
                    f"airflow-mpi: the lead has not answered in {job.patience} s: {self._why}",
                    file=sys.stderr,
                )
            farewell = await self._attend(link) if self._lead else None
            dialling.cancel()
            if link.connection:
                link.connection.abort()
            if not self._lead:
                break
            words = farewell["words"] if farewell else "lead-lost"
            self._former_lead = self._lead if farewell else None
            if self._terminating and not farewell:
                await self._pod.drain()
            if words != "released" or not (farewell and farewell["final"]):
                await self._pod.kill()
            if not farewell:
                await self._changes.until(lambda: self._terminating, LEAD_LOST_SILENCE - FENCE_SILENCE)
            if self._terminating or (farewell and farewell["final"]):
                break
        return words

    async def _attend(self, link: Link) -> Fields | None:
        while not await self._changes.until(lambda: self._farewell, 1):
            link.tick()
            if link.silence > (_ANSWER_SECONDS * 2 if self._terminating else FENCE_SILENCE):
                break
        return self._farewell

    def _terminate(self) -> None:
        if self._terminating:
            return
        self._terminating = True
        self._job.last_words("terminated", self._pod.restarts)
        self._pod.link.send("terminating")
        self._changes.notify()
        # The lead answers at once. If it cannot be heard, the ranks here must still have their warning.
        asyncio.get_running_loop().call_later(_ANSWER_SECONDS, lambda: background(self._pod.drain()))

    def _receive(self, fields: Fields, payload: bytes) -> None:
        if fields["kind"] == "bye":
            self._farewell = fields
            self._changes.notify()
        else:
            self._pod.receive(fields, payload)

    async def _dial(self) -> None:
        # With each worker's own name, all that the program may look up exist by the time that it starts.
        own = f"{self._job.name}-{self._hello['name']}" + "".join(self._job.lead.partition(".")[1:])
        pause = min(1.0, max(0.125, len(self._job.workers) / 100))
        await asyncio.get_running_loop().run_in_executor(None, names.wait_for, [own, self._job.lead], pause)
        link, began = self._pod.link, time.monotonic()
        while True:
            await self._changes.until(lambda: not link.is_connected or link.silence > _REDIAL_SECONDS)
            try:
                await self._connect()
            except (OSError, asyncio.TimeoutError) as error:
                self._why = f"{self._job.lead}: {str(error) or 'timed out'}"
                # Quick at first, when start-up time counts, but never a storm of look-ups.
                eager = (time.monotonic() - began) * len(self._job.workers) < 60
                await asyncio.sleep(0.1 if eager else 1)

    async def _connect(self) -> None:
        loop = asyncio.get_running_loop()
        if not self._lead:
            self._address = str(
                (await loop.getaddrinfo(self._job.lead, None, type=socket.SOCK_STREAM))[0][4][0]
            )

        def welcomed(fields: Fields, _: bytes) -> None:
            if self._lead in (None, fields["lead"]) and fields["lead"] != self._former_lead:
                self._lead, self._farewell = fields["lead"], self._farewell or fields["refusal"]
                self._pod.link.attach(connection)
            else:
                connection.abort()
            self._changes.notify()

        connection: Connection = await tls.dial(self._address, self._job.port, self._tls, welcomed)
        try:
            connection.write(encode({**self._hello, "lead": self._lead}))
            await self._changes.until(
                lambda: self._pod.link.connection is connection or not connection.is_open, 15
            )
        finally:
            if self._pod.link.connection is not connection:
                connection.abort()
        if not connection.is_open:
            raise ConnectionError("the connection was closed")


def main(path: str) -> int:
    async def run() -> int:
        name = f"{os.environ['AIRFLOW_MPI_GROUP']}-{os.environ['AIRFLOW_MPI_INDEX']}"
        return await Worker(Job.read(path), name, os.environ["AIRFLOW_MPI_POD"]).run()

    return asyncio.new_event_loop().run_until_complete(run())
