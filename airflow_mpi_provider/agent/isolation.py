"""Whether the lead's own node is cut off from the cluster.

Airflow replaces a job whose node is silent, and cannot stop the old ranks. So they must stop by themselves.
Only the silence of both the API server and the cluster's DNS counts, since either may be down by itself.
"""

from __future__ import annotations

import asyncio
import math
from typing import Callable

from .host import Host
from .waiting import now

CUT_OFF_SECONDS = 53.0
"""From the last answer. This exceeds the 50 s that Kubernetes takes to mark a silent node."""
_PROBE_SECONDS = 3.0
_API_RETRY_SECONDS = 60.0
_REDIAL_SECONDS = 2.5


class Isolation:
    def __init__(self, host: Host, changed: Callable[[], None]) -> None:
        self.is_cut_off = False
        self._host = host
        self._changed = changed
        self._reached_dns = False
        self._reached_api_server = False
        self._api_server_tried_at = -math.inf
        self._answered_at = now()
        self._unanswered_at = -math.inf
        self._mended_at = -math.inf
        self._unanswered_probes = 0

    @property
    def is_known(self) -> bool:
        """Silence means nothing in a pod that a network policy keeps from either server."""
        return self._reached_dns and self._reached_api_server

    def was_cut_off_since(self, moment: float) -> bool:
        """A cut does not count once every live worker has had the time to call again."""
        is_over = not self.is_cut_off and now() > self._mended_at + _REDIAL_SECONDS
        return self._unanswered_at >= moment and not is_over

    async def wait_until_replaced(self) -> None:
        """Return when the node has been cut off for so long that Airflow may have replaced the job."""
        while True:
            began_at = now()
            if await self._is_answered():
                self._note_answer(began_at)
            elif self.is_known:
                self._note_silence(began_at)
            due = self._answered_at + CUT_OFF_SECONDS
            # One probe is not enough, since this process may itself have been paused for that long.
            if self._unanswered_probes > 3 and now() + _PROBE_SECONDS > due:
                await asyncio.sleep(due - now())
                return
            await asyncio.sleep(began_at + _PROBE_SECONDS - now())

    async def _is_answered(self) -> bool:
        dns_answers = await self._host.dns_answers()
        self._reached_dns |= dns_answers
        # A connection without a request leaves a line in the API server's log, so it is made rarely.
        is_due = now() > self._api_server_tried_at + _API_RETRY_SECONDS
        is_needed = (not dns_answers) if self.is_known else (is_due and not self._reached_api_server)
        if not is_needed:
            return dns_answers
        self._api_server_tried_at = now()
        api_server_answers = await self._host.api_server_answers()
        self._reached_api_server |= api_server_answers
        return dns_answers or api_server_answers

    def _note_answer(self, moment: float) -> None:
        if self.is_cut_off:
            self._mended_at = now()
        self._answered_at = moment
        self._unanswered_probes = 0
        self.is_cut_off = False

    def _note_silence(self, moment: float) -> None:
        self._unanswered_at = moment
        self._unanswered_probes += 1
        self.is_cut_off = True
        self._changed()
