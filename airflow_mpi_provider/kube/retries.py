"""Which failed requests are repeated, and for how long."""

import logging
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import tenacity

from airflow_mpi_provider.kube.errors import ApiError

T = TypeVar("T")

OUTAGE_SECONDS = 300.0
"""Seconds for which a request is repeated through an outage of a cluster that is known to exist."""
FIRST_CONTACT_SECONDS = 8.0
_FORBIDDEN_RETRIES = 4
"""How often 403 is repeated, over some five seconds: a restarting API server briefly refuses everyone."""

log = logging.getLogger(__name__)


def backoff(failures: int, error: BaseException | None = None) -> float:
    """Seconds to wait after that many failures in a row, spread so that clients do not return as one."""
    asked = error.retry_after if isinstance(error, ApiError) else 0
    return asked + min(5.0, 0.2 * 2.0 ** min(failures, 8)) * random.uniform(0.5, 1)


def _failure(state: tenacity.RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


async def retried(once: Callable[[], Awaitable[T]], cluster_exists: Callable[[], bool]) -> T:
    """Call ``once`` until it succeeds, or its failure is not one that passes."""
    forbidden, warned = 0, False
    first_failed_at: float | None = None

    def warn_once(state: tenacity.RetryCallState) -> None:
        nonlocal warned
        if not warned and (state.seconds_since_start or 0) > FIRST_CONTACT_SECONDS:
            warned = True
            log.warning("%s Trying again for up to %d minutes.", _failure(state), OUTAGE_SECONDS // 60)

    def should_retry(state: tenacity.RetryCallState) -> bool:
        nonlocal forbidden, first_failed_at
        error = _failure(state)
        if not isinstance(error, ApiError):
            return False
        if error.status == 403:
            forbidden += 1
            return forbidden <= _FORBIDDEN_RETRIES
        limit = OUTAGE_SECONDS if cluster_exists() or error.status == 429 else FIRST_CONTACT_SECONDS
        # Counted from the first failure, since on a busy worker the first login alone can take this long.
        first_failed_at = first_failed_at or time.monotonic()
        return error.transient and time.monotonic() - first_failed_at < limit

    retrying = tenacity.AsyncRetrying(
        retry=should_retry,
        wait=lambda state: backoff(state.attempt_number, _failure(state)),
        before_sleep=warn_once,
        reraise=True,
    )
    async for attempt in retrying:
        with attempt:
            reply = await once()
    return reply
