"""Files and code that are sent with a job. Local ones are read here, once, so rendering needs no disk."""

import gzip
import hashlib
import io
import json
import os
import re
import tarfile
from collections import Counter
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal, NamedTuple
from urllib.parse import urlsplit

from pydantic import AfterValidator, PrivateAttr, ValidationInfo, model_validator
from typing_extensions import Self

from airflow_mpi_provider.job.spec.code_folder import CodeFolder
from airflow_mpi_provider.job.spec.pod_options import as_list, one_of
from airflow_mpi_provider.job.spec.values import Filled, Image, ObjectName, Text, Value, matching

MAX_FILES_BYTES = 900 * 1024
"""The limit for all files and packed code together. They go into a Secret, which holds 1 MiB."""
_MAX_FOLDER_BYTES = 20 * 1024 * 1024
_MAX_FOLDER_FILES = 5000
_ELSEWHERE = "put the rest in the image, in git or on a mount"
TOO_LARGE = f"a job can carry {MAX_FILES_BYTES // 1024} KiB; {_ELSEWHERE}"

_NoOption = Annotated[Text, matching(r"[^-\s][^\r\n]*", 2000, "one line that does not start with a hyphen")]


def local_path(path: str, base_dir: Path) -> Path:
    return base_dir / os.path.expanduser(path)  # noqa: PTH111 - Path's own raises for an unknown ~user.


def given_path(path: str, info: ValidationInfo) -> Path:
    base_dir: Path = info.context["base_dir"] if info.context else Path()
    return local_path(path, base_dir)


def windows_script(path: str, content: bytes) -> Literal["shell", "other"] | None:
    """What kind of script this is, if its first line ends as on Windows."""
    first = content.partition(b"\n")[0]
    if not first.endswith(b"\r"):
        return None
    if shell_script(path, content):
        return "shell"
    return "other" if first.startswith(b"#!") else None


def shell_script(path: str, content: bytes) -> str:
    """The file's text if it is a shell script, and otherwise nothing."""
    is_script = re.match(rb"#!.*\b(ba|da)?sh\b", content) or path.endswith((".sh", ".bash"))
    return content.decode("utf-8-sig", errors="replace") if is_script else ""


def largest(sizes: Mapping[str, int], unit: str = "bytes") -> str:
    most = ", ".join(f"{name} ({size:,} {unit})" for name, size in Counter(sizes).most_common(3))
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


def _pattern(text: str) -> str:
    if re.search(r"\\[\w*.]|\\$", text):
        raise ValueError(f"`{text:.80}` has a backslash; separate folders with /")
    if ".." in text.split("/"):
        raise ValueError(f"`{text:.80}` leads out of the folder; patterns are relative to code.path")
    return re.sub(r"^(!?)\./", r"\1/", text.strip())


_Patterns = Annotated[
    tuple[Annotated[Text, matching(r".*\S.*", 1000, "one gitignore pattern"), AfterValidator(_pattern)], ...],
    as_list,
]


class _Member(NamedTuple):
    name: str
    executable: bool
    sha256: str


class Code(Value):
    git: _NoOption | None = None
    ref: _NoOption | None = None
    secret: ObjectName | None = None
    rsync: _NoOption | None = None
    path: Filled | None = None
    exclude: _Patterns = ()
    include: _Patterns = ()
    image: Image | None = None
    _folder: Path | None = PrivateAttr(None)
    _archive: bytes = PrivateAttr(b"")
    _members: list[_Member] = PrivateAttr([])
    _left_out: list[str] = PrivateAttr([])
    _sizes: dict[str, int] = PrivateAttr({})
    _windows_scripts: dict[str, Literal["shell", "other"] | None] = PrivateAttr({})
    _shell_scripts: dict[str, str] = PrivateAttr({})

    @model_validator(mode="after")
    def _read(self, info: ValidationInfo) -> Self:
        one_of(self, "git", "rsync", "path")
        if self.git is None and (self.ref or self.secret):
            raise ValueError("ref and secret go with git")
        if self.path is None and (self.exclude or self.include):
            raise ValueError("exclude and include go with path")
        if self.git and _holds_login(self.git):
            raise ValueError("the URL holds a login, which anyone who can list pods would see; use secret")
        if self.path is not None:
            try:
                self._pack(given_path(self.path, info))
            except OSError as error:
                raise ValueError(f"{error!s:.300}") from None
        return self

    @property
    def folder(self) -> Path | None:
        """The local folder that ``path`` names."""
        return self._folder

    @property
    def archive(self) -> bytes:
        """For ``path``, the folder's files as a tar.gz."""
        return self._archive

    @property
    def names(self) -> list[str]:
        """The names of the files in the archive."""
        return [member.name for member in self._members]

    @property
    def listing(self) -> bytes:
        """What the archive holds. Unlike the archive, it is the same under every Python and zlib."""
        return json.dumps(self._members).encode() if self.path else b""

    @property
    def left_out(self) -> list[str]:
        """The files and folders that ``.gitignore`` files and ``exclude`` keep out of the archive."""
        return self._left_out

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes in each of the folder's own entries, before compression."""
        return self._sizes

    @property
    def windows_scripts(self) -> dict[str, Literal["shell", "other"] | None]:
        return self._windows_scripts

    @property
    def shell_scripts(self) -> dict[str, str]:
        """Their texts, by their names."""
        return self._shell_scripts

    def _pack(self, folder: Path) -> None:
        if not folder.is_dir():
            raise ValueError(f"there is no folder at {folder}; paths are relative to the DAG or job file")
        selection = CodeFolder(folder, self.exclude, self.include)
        files = dict(islice(selection.files(), _MAX_FOLDER_FILES + 1))
        if selection.left_out and not files:
            raise ValueError(
                f".gitignore files or exclude leave out all of {folder}; name what the job needs in include"
            )
        self._folder = folder.absolute()
        self._left_out = selection.left_out
        self._sizes = _checked_sizes(folder, files)
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as archive:
            for name, path in files.items():
                content = path.read_bytes()
                executable = _is_executable(path)
                member = tarfile.TarInfo(name)
                member.size = len(content)
                member.mode = 0o755 if executable else 0o644
                archive.addfile(member, io.BytesIO(content))
                self._members.append(_Member(name, executable, hashlib.sha256(content).hexdigest()))
                self._windows_scripts[name] = windows_script(name, content)
                if text := shell_script(name, content):
                    self._shell_scripts[name] = text
        self._archive = gzip.compress(packed.getvalue(), compresslevel=9, mtime=0)


def _holds_login(git_url: str) -> bool:
    """A user name alone is no secret in an SSH URL. In any other URL it may be a token."""
    url = urlsplit(git_url)
    if not url.username:
        return False
    return bool(url.password) or url.scheme != "ssh"


def _is_executable(path: Path) -> bool:
    return bool(path.stat().st_mode & 0o100)


def _checked_sizes(folder: Path, files: Mapping[str, Path]) -> Counter[str]:
    """The bytes in each of the folder's own entries, if the files are within the limits."""
    counts = Counter[str]()
    sizes = Counter[str]()
    for name, path in files.items():
        first_part, slash, _ = name.partition("/")
        entry = first_part + slash
        counts[entry] += 1
        sizes[entry] += path.stat().st_size
    if len(files) > _MAX_FOLDER_FILES:
        nested = {entry: count for entry, count in counts.items() if count > 1}
        most = f". {largest(nested, 'files or more')}" if nested else ""
        raise ValueError(f"{folder} has more than {_MAX_FOLDER_FILES:,} files, the limit; {_ELSEWHERE}{most}")
    if sizes.total() > _MAX_FOLDER_BYTES:
        limit = f"{_MAX_FOLDER_BYTES // 2**20} MiB, the limit before compression"
        raise ValueError(f"{folder} holds more than {limit}; {_ELSEWHERE}. {largest(sizes)}")
    return sizes
