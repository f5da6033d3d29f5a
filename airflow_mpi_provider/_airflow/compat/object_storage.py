"""`CodeStore` on Airflow's object storage."""

import contextlib
import gzip
import tempfile
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from airflow_mpi_provider._airflow.compat.masking import redact
from airflow_mpi_provider._airflow.compat.names import BaseHook, airflow_errors
from airflow_mpi_provider.exceptions import ClusterError, InvalidJobError, TrainingJobError
from airflow_mpi_provider.job.spec.code_archive import CodeArchive

_LINK_SECONDS = 7 * 24 * 3600 - 60
"""S3 and GCS allow a week. A link that is signed with temporary credentials ends with those."""
_COMPRESSION_LEVEL = 1
_UPLOAD_OPTIONS = {"s3": {"chunksize": 8 * 2**20, "max_concurrency": 4}}
"""By default, s3fs holds 500 MB of a file at a time."""


class ObjectStorage:
    def put(self, url: str, archive: CodeArchive) -> bool:
        with _reaching(url) as path:
            if _exists(path):
                return False
            # The whole file is made first, so that the store never has a part of it under its name.
            with tempfile.NamedTemporaryFile(prefix="airflow-mpi-code.") as packed:
                with gzip.GzipFile("", "wb", _COMPRESSION_LEVEL, packed, mtime=0) as compressing:
                    compressing.writelines(archive.chunks())
                packed.flush()
                path.fs.put_file(packed.name, path.path, **_UPLOAD_OPTIONS.get(path.protocol, {}))
            return True

    def link(self, url: str) -> str:
        with _reaching(url) as path:
            if not _exists(path):
                raise ClusterError(f"{url} is no longer in the store.")
            try:
                return str(path.sign(expiration=_LINK_SECONDS))
            except NotImplementedError:
                raise InvalidJobError(
                    f"code.store: {urlsplit(url).scheme} storage cannot sign links, which pods need. Use S3, "
                    "a store that speaks its protocol, GCS or Azure."
                ) from None


def _exists(path: Any) -> bool:
    """fsspec remembers listings, and its ``exists`` takes any error for "no"."""
    path.fs.invalidate_cache(path.path)
    try:
        path.fs.info(path.path)
    except FileNotFoundError:
        return False
    return True


@contextlib.contextmanager
def _reaching(url: str) -> Iterator[Any]:
    """Yields the URL's ``ObjectStoragePath``. Each provider's library has errors of its own."""
    try:
        yield _path(url)
    except TrainingJobError:
        raise
    except Exception as error:
        reason = redact(f"{type(error).__name__}: {error}")
        raise ClusterError(f"code.store: {url} cannot be reached, or refuses. {reason}") from None


def _path(url: str) -> Any:
    from airflow.sdk import ObjectStoragePath

    if conn_id := urlsplit(url).username:
        _require_connection(conn_id)
    try:
        path = ObjectStoragePath(url)
        path.fs  # noqa: B018 - This imports the provider.
    except (ImportError, ValueError) as error:
        raise InvalidJobError(
            f"code.store: Airflow cannot open {url}. Install the provider of that storage, such as "
            f"apache-airflow-providers-amazon[s3fs]. {redact(str(error))}"
        ) from None
    return path


def _require_connection(conn_id: str) -> None:
    """Without it, a provider would send the code to its cloud's bucket of that name, whoever owns that."""
    try:
        BaseHook.get_connection(conn_id)
    except airflow_errors.AirflowNotFoundException:
        raise ClusterError(
            f"code.store: there is no Airflow connection {conn_id!r}. Add it, or leave it out of the URL to "
            "use the worker's own credentials."
        ) from None
