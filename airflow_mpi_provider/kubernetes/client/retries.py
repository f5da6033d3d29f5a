"""Which failed requests are repeated, and for how long."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from airflow_mpi_provider.kubernetes.client.errors import ApiError

T = TypeVar("T")

OUTAGE_SECONDS = 300.0
"""Seconds for which a request is repeated through an outage of a cluster that is known to exist."""
FIRST_CONTACT_SECONDS = 8.0
"""Seconds for which a request is repeated to a cluster that has never answered."""
_FORBIDDEN_RETRIES = 4
"""How often 403 is repeated, over some five seconds: a restarting API server briefly refuses everyone."""

log = logging.getLogger(__name__)


def backoff(failures: int, error: BaseException | None = None) -> float:
    """Seconds to wait after that many failures in a row, spread so that clients do not return as one."""
    retry_after = error.retry_after if isinstance(error, ApiError) else 0
    exponential = min(5.0, 0.2 * 2.0 ** min(failures, 8))
    return retry_after + exponential * random.uniform(0.5, 1)


async def retried(once: Callable[[], Awaitable[T]], cluster_exists: Callable[[], bool]) -> T:
    """Call ``once`` until it succeeds, fails for good, or has failed for too long."""
    failures = 0
    forbidden = 0
    first_failed_at = 0.0
    warned = False
    while True:
        try:
            return await once()
        except ApiError as error:
            failures += 1
            if failures == 1:
                # Time counts from here, since on a busy worker the first login alone can use up the limit.
                first_failed_at = time.monotonic()
            lasted = time.monotonic() - first_failed_at
            if error.status == 403:
                forbidden += 1
                if forbidden > _FORBIDDEN_RETRIES:
                    raise
            elif not error.transient or lasted >= _time_limit(error, cluster_exists()):
                raise
            if not warned and lasted > FIRST_CONTACT_SECONDS:
                warned = True
                log.warning("%s Trying again for up to %d minutes.", error, OUTAGE_SECONDS // 60)
            await asyncio.sleep(backoff(failures, error))


def _time_limit(error: ApiError, cluster_exists: bool) -> float:
    # A cluster that answers "too many requests" exists.
    if cluster_exists or error.status == 429:
        return OUTAGE_SECONDS
    return FIRST_CONTACT_SECONDS
