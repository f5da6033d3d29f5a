"""A local ``code`` folder as a tar archive. No file is held in memory, unless the code is small."""

import gzip
import hashlib
import heapq
import json
import os
import tarfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Literal, NamedTuple

from airflow_mpi_provider.exceptions import TrainingJobError
from airflow_mpi_provider.job.spec.code_folder import CodeFile, CodeFolder
from airflow_mpi_provider.job.spec.files import MAX_FILES_BYTES, shell_script, windows_script

_CHUNK_BYTES = 1024 * 1024
_SHOWN_FILES = 3
_GZIP = 31
"""The ``wbits`` with which zlib writes a gzip file."""
_AFTER_CHECKSUM = (tarfile.REGTYPE + bytes(tarfile.LENGTH_LINK) + tarfile.POSIX_MAGIC).ljust(356, b"\0")
"""The end of a plain file's header."""
_CHECKSUM_OF_THE_REST = sum(b" " * 8 + _AFTER_CHECKSUM)
"""The checksum's own field counts as spaces."""


class Limit(NamedTuple):
    files: int
    size: int
    """In bytes, before compression."""


class Survey:
    """The size of a folder's files, found without opening them."""

    def __init__(self, folder: CodeFolder) -> None:
        self.counts = Counter[str]()
        """The files in each of the folder's own entries."""
        self.sizes = Counter[str]()
        """The bytes in each of them."""
        self.left_out: list[str] = []
        """The files and folders that ``.gitignore`` files and ``exclude`` leave out."""
        self._largest: list[tuple[int, str]] = []
        self._files = folder.files(self.left_out.append)

    def extend(self, most_files: int) -> None:
        """Go on until the last file, or the first that is one too many."""
        for file in islice(self._files, max(0, most_files + 1 - self.counts.total())):
            self._add(file.name, file.entry.stat().st_size)

    def _add(self, name: str, size: int) -> None:
        first_part, slash, _ = name.partition("/")
        self.counts[first_part + slash] += 1
        self.sizes[first_part + slash] += size
        heapq.heappush(self._largest, (size, name))
        if len(self._largest) > _SHOWN_FILES:
            heapq.heappop(self._largest)

    @property
    def largest_files(self) -> dict[str, int]:
        return {name: size for size, name in self._largest}

    def is_within(self, limit: Limit) -> bool:
        return self.counts.total() <= limit.files and self.sizes.total() <= limit.size


class _Member(NamedTuple):
    name: str
    executable: bool
    sha256: str
    start: bytes
    """The first chunk of its content."""


class CodeArchive:
    """Making one reads the files."""

    def __init__(self, folder: CodeFolder, survey: Survey, *, may_be_small: bool) -> None:
        self.folder = folder
        self.survey = survey
        self.windows_scripts: dict[str, Literal["shell", "other"]] = {}
        self.shell_scripts: dict[str, str] = {}
        """Their texts, by their names."""
        self._listing = hashlib.sha256(b"[")
        self._separator = ""
        chunks = _tar(folder.files(), self._note)
        tar_hash = hashlib.sha256()
        self.compressed = _compressed_if_small(_hashed(chunks, tar_hash.update)) if may_be_small else None
        """The tar.gz, if a Secret can hold it."""
        for chunk in chunks:
            tar_hash.update(chunk)
        self._listing.update(b"]")
        self.sha256 = tar_hash.hexdigest()
        """Of the archive before compression, whose result depends on the version of zlib."""

    @property
    def listing_sha256(self) -> str:
        """Of the files' names, modes and hashes as JSON, which is the same under every Python."""
        return self._listing.hexdigest()

    def chunks(self) -> Iterator[bytes]:
        """The archive before compression.

        :raises TrainingJobError: after the last chunk at the latest, if the files have changed since.
        """
        if self.compressed is not None:
            yield gzip.decompress(self.compressed)
            return
        tar_hash = hashlib.sha256()
        changed = "The files of code.path have changed since this try read them, so they cannot be sent."
        try:
            yield from _hashed(_tar(self.folder.files()), tar_hash.update)
        except OSError as error:
            raise TrainingJobError(f"{changed} {error}") from None
        if tar_hash.hexdigest() != self.sha256:
            raise TrainingJobError(changed)

    def _note(self, member: _Member) -> None:
        listed = json.dumps([member.name, member.executable, member.sha256])
        self._listing.update(f"{self._separator}{listed}".encode())
        self._separator = ", "
        if kind := windows_script(member.name, member.start):
            self.windows_scripts[member.name] = kind
        if text := shell_script(member.name, member.start):
            self.shell_scripts[member.name] = text


def _tar(files: Iterable[CodeFile], done: Callable[[_Member], None] | None = None) -> Iterator[bytes]:
    """What `tarfile.TarFile` would write. That class keeps every member in memory.

    :param done: is told of each file. Without it, the files are not hashed one by one.
    """
    written = 0
    for file in files:
        for chunk in _member(file, done):
            written += len(chunk)
            yield chunk
    end = 2 * tarfile.BLOCKSIZE
    yield bytes(end + -(written + end) % tarfile.RECORDSIZE)


def _member(file: CodeFile, done: Callable[[_Member], None] | None) -> Iterator[bytes]:
    with open(file.entry, "rb", buffering=0) as source:  # noqa: PTH123 - A Path costs as much as the reading.
        status = os.fstat(source.fileno())
        executable = bool(status.st_mode & 0o100)
        yield _header(file.name, status.st_size, 0o755 if executable else 0o644)
        content_hash = hashlib.sha256()
        start = b""
        left = status.st_size
        while left:
            chunk = source.read(min(left, _CHUNK_BYTES))
            if not chunk:
                raise OSError(f"{file.name} has become shorter while it was read")
            if done:
                content_hash.update(chunk)
            start = start or chunk
            left -= len(chunk)
            yield chunk
    yield bytes(-status.st_size % tarfile.BLOCKSIZE)
    if done:
        done(_Member(file.name, executable, content_hash.hexdigest(), start))


def _header(name: str, size: int, mode: int) -> bytes:
    """Only unusual names are left to ``tarfile``, which takes longer than reading the file does."""
    if not name.isascii() or len(name) > tarfile.LENGTH_NAME:
        member = tarfile.TarInfo(name)
        member.size = size
        member.mode = mode
        return member.tobuf()
    owner = group = modified_at = 0
    fields = b"%07o\0%07o\0%07o\0%011o\0%011o\0" % (mode, owner, group, size, modified_at)
    start = name.encode().ljust(tarfile.LENGTH_NAME, b"\0") + fields
    return b"%s%06o\0 %s" % (start, sum(start) + _CHECKSUM_OF_THE_REST, _AFTER_CHECKSUM)


def _hashed(chunks: Iterator[bytes], update: Callable[[bytes], None]) -> Iterator[bytes]:
    for chunk in chunks:
        update(chunk)
        yield chunk


def _compressed_if_small(chunks: Iterator[bytes]) -> bytes | None:
    """It takes no further chunk once the result is too large."""
    compressor = zlib.compressobj(level=9, wbits=_GZIP)
    compressed = bytearray()
    for chunk in chunks:
        compressed += compressor.compress(chunk)
        if len(compressed) > MAX_FILES_BYTES:
            return None
    compressed += compressor.flush()
    return bytes(compressed) if len(compressed) <= MAX_FILES_BYTES else None
