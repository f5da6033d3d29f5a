"""Files that are sent with a job. Local ones are read here, once, so rendering needs no disk."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import PrivateAttr, ValidationInfo, model_validator
from typing_extensions import Self

from airflow_mpi_provider.job.spec.pod_options import one_of
from airflow_mpi_provider.job.spec.values import Filled, Text, Value

MAX_FILES_BYTES = 900 * 1024
"""The limit for all files and packed code together. They go into a Secret, which holds 1 MiB."""
TOO_LARGE = f"a job can carry {MAX_FILES_BYTES // 1024} KiB; put the rest in the image, in code or on a mount"


_SHELL_LINE = re.compile(rb"#!.*\b(ba|da)?sh\b")


def local_path(path: str, base_dir: Path) -> Path:
    return base_dir / os.path.expanduser(path)  # noqa: PTH111 - Path's own raises for an unknown ~user.


def given_path(path: str, info: ValidationInfo) -> Path:
    base_dir: Path = info.context["base_dir"] if info.context else Path()
    return local_path(path, base_dir)


def windows_script(path: str, content: bytes) -> Literal["shell", "other"] | None:
    """What kind of script this is, if its first line ends as on Windows."""
    is_shell_script = bool(shell_script(path, content))
    if not (is_shell_script or content.startswith(b"#!")):
        return None
    if not content.partition(b"\n")[0].endswith(b"\r"):
        return None
    return "shell" if is_shell_script else "other"


def shell_script(path: str, content: bytes) -> str:
    """The file's text if it is a shell script, and otherwise nothing."""
    is_script = _SHELL_LINE.match(content) or path.endswith((".sh", ".bash"))
    return content.decode("utf-8-sig", errors="replace") if is_script else ""


def largest(sizes: Mapping[str, int], unit: str = "bytes") -> str:
    most = ", ".join(f"{name} ({size:,} {unit})" for name, size in Counter(sizes).most_common(4))
    return f"The largest: {most}"


class File(Value):
    text: Text | None = None
    path: Filled | None = None
    _content: bytes = PrivateAttr(b"")
    _executable: bool = PrivateAttr(False)

    @model_validator(mode="after")
    def _read(self, info: ValidationInfo) -> Self:
        one_of(self, "text", "path")
        if self.path is None:
            self._content = (self.text or "").encode()
            return self
        local = given_path(self.path, info)
        try:
            if not local.is_file():
                raise ValueError(f"there is no file at {local}; paths are relative to the DAG or job file")
            if local.stat().st_size > MAX_FILES_BYTES:
                raise ValueError(f"{local} is too large: {TOO_LARGE}")
            self._content = local.read_bytes()
            self._executable = _is_executable(local)
        except OSError as error:
            raise ValueError(f"{error!s:.300}") from None
        return self

    @property
    def content(self) -> bytes:
        return self._content

    @property
    def executable(self) -> bool:
        return self._executable or self._content.startswith(b"#!")


def _is_executable(path: Path) -> bool:
    return bool(path.stat().st_mode & 0o100)
