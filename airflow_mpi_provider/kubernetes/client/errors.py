"""Failed requests, with messages that say what to do."""

import contextlib
import json
from collections.abc import Iterator

from airflow_mpi_provider.exceptions import ClusterError


class ApiError(ClusterError):
    """A request that failed; ``status`` is 0 if no answer came."""

    def __init__(self, message: str, status: int = 0, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after

    @property
    def transient(self) -> bool:
        return self.status in (0, 401, 408, 429) or self.status >= 500


def from_response(status: int, text: str, retry_after: str, action: str, source: str) -> ApiError:
    """:param source: what to call the configuration that we logged in with."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        text = json.loads(text)["message"]
    if status == 403 and 'User "system:anonymous"' in text:
        # A server that allows anonymous requests answers 403 when it does not know the credentials.
        status = 401
    if status == 401:
        message = f"The cluster does not accept the credentials of {source}. Renew them."
    elif status == 403 and "cannot " in text:
        message = f"Not allowed to {action}. Grant that to the user of {source}. ({text})"
    else:
        message = f"The cluster answered {status} when asked to {action}: {text[:2000]}"
    return ApiError(message, status, float(retry_after) if retry_after.isdigit() else 0)


@contextlib.contextmanager
def ignore_not_found(*other_statuses: int) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status not in (404, *other_statuses):
            raise
