"""Keeping one client logged in."""

import asyncio
import time

from airflow_mpi_provider.kube.credentials import ClusterConfig, Credentials, log_in
from airflow_mpi_provider.kube.errors import ApiError
from airflow_mpi_provider.kube.exec_plugin import PluginError

_RENEW_EARLY = 10.0
_BETWEEN_LOGINS = 1.0
"""Seconds for which even a failed or refused login stands, so that many requests share one plugin run."""


class Login:
    """The current credentials. All requests that need new ones wait for the same login."""

    def __init__(self, config: ClusterConfig) -> None:
        self._config = config
        self._login: asyncio.Future[Credentials] | None = None
        self._valid: Credentials | None = None
        self._ended_at = 0.0

    async def credentials(self) -> Credentials:
        if self._valid and time.time() < self._valid.expires_at - _RENEW_EARLY:
            return self._valid
        if self._login is None or (
            self._login.done() and time.monotonic() > self._ended_at + _BETWEEN_LOGINS
        ):
            self._login = asyncio.create_task(self._log_in())
            # Its error is for the requests that wait, and they may all have been cancelled.
            self._login.add_done_callback(lambda login: login.cancelled() or login.exception())
        try:
            return await asyncio.shield(self._login)
        except PluginError as error:
            raise ApiError(str(error)) from None

    def discard(self, credentials: Credentials) -> None:
        if self._valid is credentials:
            self._valid = None

    async def _log_in(self) -> Credentials:
        try:
            self._valid = await asyncio.to_thread(log_in, self._config)
            return self._valid
        finally:
            self._ended_at = time.monotonic()
