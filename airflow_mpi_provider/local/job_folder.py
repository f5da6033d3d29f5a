"""The folder that stands in for a pod's file system."""

import io
import os
import re
import secrets
import shlex
import sys
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from airflow_mpi_provider.job.spec.job import JobSpec

HOSTFILE = "/etc/mpi/hostfile"


class JobFolder:
    """Decides where everything goes. Nothing exists until `create`."""

    def __init__(self, spec: JobSpec) -> None:
        base = tempfile.gettempdir()
        # The path is put into shell lines, inside and outside of quotes.
        self.folder = Path(
            base if shlex.quote(base) == base else "/tmp", f"airflow-mpi-{secrets.token_hex(8)}"
        )
        self.root, self.bin, self.home, self.tmp = (self.folder / n for n in ("root", "bin", "home", "tmp"))
        self._spec = spec
        self._working_dir = PurePosixPath(spec.working_dir or "/")
        file_contents = [
            *map(PurePosixPath, spec.files),
            *([self._working_dir / "code"] if spec.code else []),
        ]
        folders = {parent for path in file_contents for parent in path.parents}
        # The user's own folder serves as it is, unless something would have to be written into it.
        self._uses_own_folder = spec.working_dir is not None and Path(spec.working_dir).is_dir()
        in_place = self._uses_own_folder and self._working_dir not in folders
        self.working_dir = Path(self._working_dir) if in_place else self.inside(str(self._working_dir))

        if spec.working_dir:
            folders.add(self._working_dir)
        # A folder that this machine has too, such as /etc, still means that one.
        moved = {*file_contents, HOSTFILE, *(folder for folder in folders if not Path(folder).exists())}
        names = "|".join(re.escape(str(path)) for path in sorted(map(str, moved)))
        self._moved = re.compile(rf"(?<![^\s=:,;'\"(<>|&@])(?:{names})(?![^\s/:,;'\")<>|&])")

    def inside(self, path: str) -> Path:
        # Normalising first keeps `..` from leading out.
        return self.root / os.path.normpath(f"/{path}").lstrip("/")

    def log(self, name: str) -> Path:
        return self.folder / f"{name}.log"

    def relocated(self, text: str) -> str:
        """The text, with every path of a file or of the code changed to where that is here."""
        return self._moved.sub(lambda path: f"{self.root}{path[0]}", text)

    def create(self, own_files: Mapping[Path, str]) -> None:
        self.folder.mkdir(mode=0o700)
        for folder in (self.bin, self.home, self.tmp, self.inside(str(self._working_dir))):
            folder.mkdir(parents=True)
        if self._spec.code:
            (code := self.working_dir / "code").mkdir()
            with tarfile.open(fileobj=io.BytesIO(self._spec.code.archive)) as archive:
                for member in archive:
                    if content := archive.extractfile(member):
                        _write(code / member.name, content.read(), executable=bool(member.mode & 0o100))
        for path, text in own_files.items():
            _write(path, text.encode(), executable=False)
        for name, file in self._spec.files.items():
            _write(self.inside(name), file.content, executable=file.executable)
        # Both names mean the worker's Python. A link to it would lose the virtual environment.
        python = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n'
        for name in ("python", "python3"):
            beside = Path(sys.executable).with_name(name)
            if not (beside.exists() and beside.samefile(sys.executable)):
                _write(self.bin / name, python.encode(), executable=True)
        if self._uses_own_folder and self.working_dir.is_relative_to(self.root):
            # Last, so that nothing is written through one of these links.
            for sibling in Path(self._working_dir).iterdir():
                if not (link := self.working_dir / sibling.name).exists():
                    link.symlink_to(sibling)


def _write(path: Path, content: bytes, *, executable: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    path.chmod(0o700 if executable else 0o600)
