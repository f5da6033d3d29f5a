"""The agent of every pod but the first. It dials the lead, and hosts ranks until the lead has ended."""

from __future__ import annotations

import asyncio
from typing import Any, Sequence

from . import events
from .console import Console
from .host import WorkerHost
from .job import FENCE_SILENCE, LEAD_LOST_SILENCE, Job
from .link import Connection, Link
from .messages import Bye, Envelope, Fenced, Hello, Message, Terminating, Welcome
from .pod import Pod
from .waiting import Changes, background, now

_REDIAL_SECONDS = 5.0
"""After this silence a new connection is quicker than TCP's next try on the old one."""
_ANSWER_SECONDS = 3.0
"""How long a worker that is told to stop waits for the lead's order to drain."""
_WELCOME_SECONDS = 5.0
_EXIT_SECONDS = 0.5
"""A worker ends this long before its grace period does, since its Job waits after a pod that was killed."""
_GIVEN_UP = (events.REPLACED, events.FAULTY_NODE)


class Worker:
    def __init__(self, job: Job, host: WorkerHost, name: str) -> None:
        self._job = job
        self._host = host
        self._name = name
        self._id = host.new_id()
        self._changes = Changes()
        self._console = Console(host)
        self._pod = Pod(job, host, self._console)
        self._lead_id: str | None = None
        """Tells one try of the lead from the next."""
        self._former_lead_id: str | None = None
        """That lead has said goodbye, but still answers for as long as it writes its log."""
        self._goodbye: Bye | None = None
        self._dial_error = "no answer yet"
        self._handover: Sequence[Any] | None = None
        self._is_terminating = False
        self._has_lost_lead = False
        """Its Job stops it when another worker has ended for that reason. It still has to report the loss."""

    async def run(self) -> int:
        """Returns the exit code."""
        self._host.on_sigterm(self._terminate)
        await self._pod.listen()
        ending = await self._serve_leads()
        if self._job.keeps_workers and ending not in _GIVEN_UP:
            await self._changes.until(lambda: self._is_terminating)
        await self._console.close(in_cluster=self._job.in_cluster)
        if self._is_terminating and not self._has_lost_lead:
            ending = events.TERMINATED
        self._set_termination_message(ending)
        return self._exit_code(ending)

    def _exit_code(self, ending: str) -> int:
        if not self._job.renumbers_workers:
            return events.SIGTERM_EXIT if self._is_terminating else 0
        if self._is_terminating or ending == events.CUT_OFF:
            return events.SUCCESSOR_EXIT
        # After 0 the Job stops all its pods. After 143 it waits, while Airflow keeps it off this node.
        return events.SIGTERM_EXIT if ending in _GIVEN_UP else 0

    async def _serve_leads(self) -> str:
        """Serve each try of the lead and each of its successors, and return the termination message."""
        ending = ""
        tries = 0
        while tries <= self._job.backoff_limit:
            goodbye = await self._serve_lead()
            if goodbye is None:
                break
            ending = goodbye.termination_message
            if goodbye.is_final or self._is_terminating:
                break
            if ending == events.HANDED_OVER:
                self._handover = goodbye.handover or self._handover
            else:
                tries += 1
        return events.LEAD_LOST if ending == events.HANDED_OVER else ending

    async def _serve_lead(self) -> Bye | None:
        """Returns None if no lead has answered."""
        self._lead_id = None
        self._goodbye = None
        link = self._pod.link = Link(self._receive, is_worker=True)
        dialling = background(self._dial(link))
        timeout = self._job.start_timeout
        if not await self._changes.until(lambda: self._lead_id or self._is_terminating, timeout):
            self._console.say(f"the lead has not answered in {timeout} s: {self._dial_error}")
        goodbye = await self._attend(link) if self._lead_id else None
        dialling.cancel()
        if link.connection:
            link.connection.abort()
        if goodbye:
            await self._end_run(goodbye)
        return goodbye

    async def _attend(self, link: Link) -> Bye:
        """Return the lead's goodbye, or one of our own if the lead stays silent."""
        is_fenced = False
        reaches_cluster: asyncio.Future[bool] | None = None
        while True:
            limit = LEAD_LOST_SILENCE if is_fenced else FENCE_SILENCE
            await self._changes.until(lambda: self._goodbye, min(1.0, limit - link.silence + 0.01))
            if self._goodbye:
                self._former_lead_id = self._lead_id
                return self._goodbye
            link.tick()
            self._changes.notify()
            if self._is_terminating and self._pod.is_drained and link.silence > 2 * _ANSWER_SECONDS:
                self._has_lost_lead = self._job.renumbers_workers and is_fenced
                return Bye(events.LEAD_LOST, is_final=True)
            if link.silence <= FENCE_SILENCE:
                is_fenced = False
            elif not is_fenced:
                is_fenced = True
                self._fence(link)
                reaches_cluster = background(self._reaches_cluster())
            elif link.silence > LEAD_LOST_SILENCE and reaches_cluster:
                self._has_lost_lead = self._job.renumbers_workers and await reaches_cluster
                return Bye(events.LEAD_LOST if await reaches_cluster else events.CUT_OFF, is_final=False)

    def _fence(self, link: Link) -> None:
        """Kill the ranks, since the lead is about to start others. If it comes back, it restarts them."""
        if self._pod.has_run:
            link.send(Fenced(self._pod.tally.restarts, link.silence))
            background(self._pod.kill())

    async def _reaches_cluster(self) -> bool:
        if not self._job.in_cluster:
            return True
        return await self._host.dns_answers() or await self._host.api_server_answers()

    async def _end_run(self, goodbye: Bye) -> None:
        if goodbye.termination_message != events.RELEASED or not goodbye.is_final:
            await self._pod.kill()
        elif self._pod.may_outlast_job and self._job.keeps_programs:
            await self._pod.run_to_end()
        elif self._pod.may_outlast_job:
            await asyncio.wait([background(self._pod.drain())], timeout=self._job.grace)

    def _terminate(self) -> None:
        if self._is_terminating:
            return
        self._is_terminating = True
        self._set_termination_message(events.TERMINATED)
        self._pod.link.send(Terminating())
        self._changes.notify()
        # The lead answers at once. If it cannot be heard, the ranks here must still have their warning.
        loop = asyncio.get_running_loop()
        loop.call_later(_ANSWER_SECONDS, lambda: background(self._pod.drain()))
        if self._job.renumbers_workers:
            loop.call_later(
                self._job.grace - _EXIT_SECONDS, self._receive, Bye(events.REPLACED, is_final=True)
            )

    def _set_termination_message(self, word: str) -> None:
        tally = self._pod.tally
        self._host.set_termination_message(tally.added_if_news(word, self._job.budget.restarts))

    def _receive(self, message: Message) -> None:
        if isinstance(message, Bye):
            self._goodbye = message
            self._changes.notify()
        else:
            self._pod.receive(message)

    async def _dial(self, link: Link) -> None:
        began_at = now()
        pods = sum(role.pods for role in self._job.roles)
        while True:
            await self._changes.until(lambda: not link.is_connected or link.silence > _REDIAL_SECONDS)
            try:
                await self._connect(link)
            except (OSError, asyncio.TimeoutError) as error:
                self._dial_error = str(error) or "timed out"
                # Calls are frequent at first, when start-up time counts. A large job slows down sooner.
                # After a cut, each moment counts toward the silence.
                is_eager = (now() - began_at) * pods < 120 or self._lead_id is not None
                await asyncio.sleep(0.1 if is_eager else 1)

    async def _connect(self, link: Link) -> None:
        connection = await self._host.dial(same_lead=self._lead_id is not None)
        connection.receiver = lambda envelope: self._receive_welcome(link, connection, envelope.message)
        connection.on_close = self._changes.notify
        identity = self._host.identity
        hello = Hello(self._name, identity.pod, identity.node, self._id, self._lead_id)
        if self._lead_id is None and self._handover:
            hello = hello._replace(position=self._pod.position, handover=self._handover)
        try:
            connection.send(Envelope(hello))
            await self._changes.until(
                lambda: link.connection is connection or not connection.is_open, _WELCOME_SECONDS
            )
        finally:
            if link.connection is not connection:
                connection.abort()
        if not connection.is_open:
            raise ConnectionError("the connection was closed")

    def _receive_welcome(self, link: Link, connection: Connection, message: Message) -> None:
        if (
            not isinstance(message, Welcome)
            or message.lead_id == self._former_lead_id
            or self._lead_id not in (None, message.lead_id)
        ):
            connection.abort()
        elif message.refusal:
            self._lead_id = message.lead_id
            self._goodbye = Bye(message.refusal, message.is_final)
        else:
            self._lead_id = message.lead_id
            link.attach(connection)
        self._changes.notify()
