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
_FORBIDDEN_RETRIES = 4
"""How often 403 is repeated, over some five seconds: a restarting API server briefly refuses everyone."""

log = logging.getLogger(__name__)


def backoff(failures: int, error: BaseException | None = None) -> float:
    """Seconds to wait after that many failures in a row, spread so that clients do not return as one."""
    asked = error.retry_after if isinstance(error, ApiError) else 0
    return asked + min(5.0, 0.2 * 2.0 ** min(failures, 8)) * random.uniform(0.5, 1)


async def retried(once: Callable[[], Awaitable[T]], cluster_exists: Callable[[], bool]) -> T:
    """Call ``once`` until it succeeds, or its failure is not one that passes."""
    failures, forbidden, warned, first_failed_at = 0, 0, False, 0.0
    while True:
        try:
            return await once()
        except ApiError as error:
            failures, forbidden = failures + 1, forbidden + (error.status == 403)
            # Counted from the first failure, since on a busy worker the first login alone can take this long.
            first_failed_at = first_failed_at or time.monotonic()
            lasted = time.monotonic() - first_failed_at
            limit = OUTAGE_SECONDS if cluster_exists() or error.status == 429 else FIRST_CONTACT_SECONDS
            if (
                forbidden > _FORBIDDEN_RETRIES
                if error.status == 403
                else not error.transient or lasted >= limit
            ):
                raise
            if not warned and lasted > FIRST_CONTACT_SECONDS:
                warned = True
                log.warning("%s Trying again for up to %d minutes.", error, OUTAGE_SECONDS // 60)
            await asyncio.sleep(backoff(failures, error))
