"""A job's digest: a hash of what the user has asked for, which tells an unchanged task from an edited one.

It says nothing about our own scripts, the Python that computed it, the back end, ``log_ranks`` or where local
files lie. Parameters at their defaults are no part of it, so a release may add one.
"""

import hashlib
import json
from typing import TYPE_CHECKING, Any

from airflow_mpi_provider.job.spec import function_files

if TYPE_CHECKING:
    from airflow_mpi_provider.job.spec.job import JobSpec

RULE = 2
"""The version that is stored with each digest. Raise it if an unchanged task would get another digest."""


def digest(spec: "JobSpec") -> str:
    return hashed(*users_part(spec))


def users_part(spec: "JobSpec") -> tuple["JobSpec", list[str]]:
    """The spec without our program for functions, and the hashes of its function, files and local code."""
    contents = []
    if is_function(spec):
        own = dict(spec.files)
        contents.append(own.pop(function_files.CALL).content)
        del own[function_files.PROGRAM]
        del own[function_files.PLACE]
        spec = spec.model_copy(update={"files": own, "command": None})
    contents += [file.content for _, file in sorted(spec.files.items())]
    hashes = list(map(sha256, contents))
    if spec.code:
        hashes.append(spec.code.archive.listing_sha256 if spec.code.archive else sha256(b""))
    return spec, hashes


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def is_function(spec: "JobSpec") -> bool:
    return spec.files.keys() >= {function_files.PROGRAM, function_files.CALL, function_files.PLACE}


def hashed(spec: "JobSpec", hashes: list[str]) -> str:
    """:param hashes: those of the contents of its files and code."""
    left_out: Any = {
        "backend": True,
        "log_ranks": True,
        "files": {"__all__": {"path"}},
        "code": {"path", "exclude", "include", "store"},
        "checkpoints": {"resume"},
    }
    described = spec.model_dump(mode="json", exclude_defaults=True, exclude=left_out, by_alias=True)
    if spec.manifest:
        # With a manifest the kind has no default, and that of the optional count is 0.
        described["kind"] = spec.kind
        count_field = spec.optional_count
        if count_field:
            described.setdefault(count_field, getattr(spec, count_field))
            if not described[count_field]:
                del described[count_field]
    return sha256(json.dumps([described, hashes], sort_keys=True).encode())[:32]
