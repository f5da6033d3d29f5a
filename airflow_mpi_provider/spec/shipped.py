"""Files and code that travel with a job. Local ones are read here, once, so that rendering needs no disk."""

import gzip
import io
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import PrivateAttr, ValidationInfo, model_validator
from typing_extensions import Self

from airflow_mpi_provider.spec.pod import one_of
from airflow_mpi_provider.spec.values import Filled, Image, ObjectName, Text, Value, matching

MAX_SHIPPED_BYTES = 900 * 1024
"""Of all files and packed code together. A Secret holds 1 MiB."""
_MAX_FOLDER_BYTES = 20 * 1024 * 1024
_MAX_FOLDER_FILES = 5000
_LEFT_OUT = (".git", ".hg", ".venv", "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".env")
TOO_LARGE = (
    f"a job can carry {MAX_SHIPPED_BYTES // 1024} KiB; put the rest in the image, in git or on a mount"
)

_NoOption = Annotated[Text, matching(r"[^-\s][^\r\n]*", 2000, "one line that does not start with a hyphen")]


def _local(path: str, info: ValidationInfo) -> Path:
    base_dir: Path = info.context["base_dir"] if info.context else Path()
    return base_dir / Path(path).expanduser()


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
        local = _local(self.path, info)
        if not local.is_file():
            raise ValueError(f"there is no file at {local}; paths are relative to the DAG or job file")
        if local.stat().st_size > MAX_SHIPPED_BYTES:
            raise ValueError(f"{local} is too large: {TOO_LARGE}")
        try:
            self._content, self._executable = local.read_bytes(), _is_executable(local)
        except OSError as error:
            raise ValueError(str(error)) from None
        return self

    @property
    def content(self) -> bytes:
        return self._content

    @property
    def executable(self) -> bool:
        return self._executable or self._content.startswith(b"#!")


class Code(Value):
    git: _NoOption | None = None
    ref: _NoOption | None = None
    secret: ObjectName | None = None
    rsync: _NoOption | None = None
    path: Filled | None = None
    image: Image | None = None
    _archive: bytes = PrivateAttr(b"")

    @model_validator(mode="after")
    def _read(self, info: ValidationInfo) -> Self:
        one_of(self, "git", "rsync", "path")
        if self.git is None and (self.ref or self.secret):
            raise ValueError("ref and secret go with git")
        if self.git and (url := urlsplit(self.git)).username and (url.password or url.scheme != "ssh"):
            raise ValueError("the URL holds a login, which anyone who can list pods would see; use secret")
        if self.path is not None:
            try:
                self._archive = _pack(_local(self.path, info))
            except OSError as error:
                raise ValueError(str(error)) from None
        return self

    @property
    def archive(self) -> bytes:
        """For ``path``, the folder's files as a tar.gz. The same files give the same bytes."""
        return self._archive


def _is_executable(path: Path) -> bool:
    return bool(path.stat().st_mode & 0o100)


def _files(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    # Links are followed, since a folder that comes from git-sync or a ConfigMap is made of them.
    ancestors |= {folder.resolve()}
    for entry in sorted(folder.iterdir()):
        if entry.name in _LEFT_OUT:
            continue
        if entry.is_file():
            yield entry
        elif entry.is_dir() and entry.resolve() not in ancestors:
            yield from _files(entry, ancestors)


def _pack(folder: Path) -> bytes:
    if not folder.is_dir():
        raise ValueError(f"there is no folder at {folder}; paths are relative to the DAG or job file")
    packed, size = io.BytesIO(), 0
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for count, path in enumerate(_files(folder)):
            member = tarfile.TarInfo(path.relative_to(folder).as_posix())
            member.size, member.mode = path.stat().st_size, 0o755 if _is_executable(path) else 0o644
            size += member.size
            if size > _MAX_FOLDER_BYTES or count >= _MAX_FOLDER_FILES:
                raise ValueError(f"{folder} is too large: once compressed, {TOO_LARGE}")
            with path.open("rb") as content:
                archive.addfile(member, content)
    return gzip.compress(packed.getvalue(), mtime=0)
