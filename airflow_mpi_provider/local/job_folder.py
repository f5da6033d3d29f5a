"""A job's private folder, a part of which stands in for the pods' file system."""

import io
import os
import re
import secrets
import shlex
import sys
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from airflow_mpi_provider.job.launch_plan import HOSTFILE
from airflow_mpi_provider.job.spec.job import JobSpec

_PREFIX = "airflow-mpi-"
_FALLBACK = "/tmp"
_MAX_SOCKET_PATH = 107
_LONGEST_SOCKET = "999/run/ranks.socket"
"""Below the job's folder."""


class JobFolder:
    """Decides where everything goes. Nothing exists until `create`."""

    def __init__(self, spec: JobSpec) -> None:
        self.folder = _new_folder()
        self.root = self.folder / "root"
        self.bin = self.folder / "bin"
        self.home = self.folder / "home"
        self.tmp = self.folder / "tmp"
        self.key = self.folder / "key.pem"
        self.requirements = self.folder / "requirements.txt"
        self.python = Path(sys.executable) if _is_plain_word(sys.executable) else self.folder / "python"
        """The worker's Python, under a path that needs no quotes."""
        self._spec = spec
        self._working_dir = PurePosixPath(spec.working_dir or "/")

        contents = [PurePosixPath(path) for path in spec.files]
        if spec.code:
            contents.append(self._working_dir / "code")
        folders = {parent for path in contents for parent in path.parents}
        # The user's own folder serves as it is, unless something would have to be written into it.
        self._uses_own_folder = spec.working_dir is not None and Path(spec.working_dir).is_dir()
        in_place = self._uses_own_folder and self._working_dir not in folders
        self.working_dir = Path(self._working_dir) if in_place else self.inside(str(self._working_dir))
        self.code = self.working_dir / "code"

        if spec.working_dir:
            folders.add(self._working_dir)
        # A folder that this machine has too, such as /etc, still means that one.
        moved = {*contents, HOSTFILE, *(folder for folder in folders if not Path(folder).exists())}
        names = "|".join(re.escape(path) for path in sorted(map(str, moved)))
        self._moved = re.compile(rf"(?<![^\s=:,;'\"(<>|&@])(?:{names})(?![^\s/:,;'\")<>|&])")

    def inside(self, path: str) -> Path:
        # Normalising first keeps `..` from leading out.
        return self.root / os.path.normpath(f"/{path}").lstrip("/")

    def of_pod(self, number: str) -> Path:
        """Its name is short, since a Unix socket lies below it."""
        return self.folder / number

    def relocated(self, text: str) -> str:
        """The text, with every path of a file or of the code changed to where that is here."""
        return self._moved.sub(lambda path: f"{self.root}{path[0]}", text)

    def relocated_words(self, words: Sequence[str]) -> tuple[str, ...]:
        return tuple(map(self.relocated, words))

    def create(self, own_files: Mapping[Path, str | bytes]) -> None:
        self.folder.mkdir(mode=0o700)
        for folder in (self.bin, self.home, self.tmp, self.inside(str(self._working_dir))):
            folder.mkdir(parents=True)
        if self._spec.code:
            self._unpack_code(self._spec.code.archive)
        for path, content in own_files.items():
            write_file(path, content)
        for name, file in self._spec.files.items():
            write_file(self.inside(name), file.content, executable=file.executable)
        self._write_pythons()
        # This comes last, so that nothing is written through one of the links.
        if self._uses_own_folder and self.working_dir.is_relative_to(self.root):
            self._link_own_folder()

    def _unpack_code(self, packed: bytes) -> None:
        self.code.mkdir()
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            for member in archive:
                if content := archive.extractfile(member):
                    write_file(self.code / member.name, content.read(), executable=bool(member.mode & 0o100))

    def _write_pythons(self) -> None:
        """Scripts that start the worker's Python. A link to it would lose the virtual environment."""
        script = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n'
        for name in ("python", "python3"):
            beside = Path(sys.executable).with_name(name)
            if not (beside.exists() and beside.samefile(sys.executable)):
                write_file(self.bin / name, script, executable=True)
        if self.python.is_relative_to(self.folder):
            write_file(self.python, script, executable=True)

    def _link_own_folder(self) -> None:
        for entry in Path(self._working_dir).iterdir():
            link = self.working_dir / entry.name
            if not link.exists():
                link.symlink_to(entry)


def write_file(path: Path, content: str | bytes, *, executable: bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    path.chmod(0o700 if executable else 0o600)


def existing_folders() -> list[Path]:
    """Those of all users' jobs, as far as this process shares their temporary folder."""
    parents = dict.fromkeys((tempfile.gettempdir(), _FALLBACK))
    return [folder for parent in parents for folder in Path(parent).glob(f"{_PREFIX}*")]


def _new_folder() -> Path:
    """In the system's temporary folder, or in /tmp if the job could not use a path below that."""
    name = f"{_PREFIX}{secrets.token_hex(8)}"
    folder = Path(tempfile.gettempdir(), name)
    fits_socket = len(os.fsencode(folder / _LONGEST_SOCKET)) <= _MAX_SOCKET_PATH
    # The path is put into shell lines, inside and outside of quotes.
    return folder if fits_socket and _is_plain_word(str(folder)) else Path(_FALLBACK, name)


def _is_plain_word(text: str) -> bool:
    return shlex.quote(text) == text
