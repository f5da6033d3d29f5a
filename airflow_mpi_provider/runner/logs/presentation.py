"""One pod's whole lines, sorted for a reader: which to show, and which are a traceback."""

import re
from collections.abc import Collection, Iterator

from airflow_mpi_provider.agent.output.mpirun_tags import RANK_TAG

_OPEN_MPI_BORDER = re.compile(r"-{50,}$")
# The first lines of those Open MPI banners that are hidden, because the failure report gives their facts.
_EXPLAINED = re.compile(
    r"Primary job +terminated normally|MPI_ABORT was invoked on rank"
    r"|(?:mpirun|mpiexec|prterun)\S{0,20} (?:detected that one or more processes|noticed that process rank)"
)
_HYDRA = re.compile(
    r"={70,}$|=   (?:BAD TERMINATION|PID \d|RANK \d|EXIT CODE|EXIT STATUS|KILLED BY|CLEANING UP"
    r"|YOU CAN IGNORE)"
    r"|YOUR APPLICATION TERMINATED WITH THE EXIT STRING"
    r"|This typically refers to a problem with your application"
    r"|Please see the FAQ page for debugging suggestions"
)
_LONGEST_BANNER = 20
_TAGS = re.compile(r"(?:\[rank \d{1,7}\] |\[[a-z][-\w]{0,40}\] )?(?:\[rank\d{1,7}\]: ?)?")
_TRACEBACK = "Traceback (most recent call last):"
_MAX_TRACEBACKS = 4096


class Presentation:
    def __init__(self, log_ranks: Collection[int] | None) -> None:
        self._ranks = None if log_ranks is None else frozenset(log_ranks)
        self._pending_border: str | None = None
        """A line of dashes or equals signs. It is shown unless the next line starts a hidden banner."""
        self._open_mpi_lines_left = 0
        """Inside a hidden Open MPI banner, the most lines that it may still have."""
        self._in_hydra_banner = False
        self._in_traceback: set[str] = set()
        """The tags of the ranks and pods that are printing a traceback."""

    def sort(self, line: str) -> Iterator[tuple[bool, str]]:
        """The lines to show now, each with whether it is part of a traceback."""
        if tag := RANK_TAG.match(line):
            if self._ranks is None or int(tag[1]) in self._ranks:
                yield self._is_traceback(line), line
            return
        border = self._pending_border
        self._pending_border = None
        if self._is_in_open_mpi_banner(line, border) or self._is_in_hydra_banner(line, border):
            return
        if border:
            yield False, border
        is_hydra_border = line.startswith("==") and _HYDRA.match(line)
        if is_hydra_border or _OPEN_MPI_BORDER.match(line):
            self._pending_border = line
        elif not _HYDRA.match(line):
            yield self._is_traceback(line), line

    def close(self) -> list[str]:
        """The lines that were held back and are still to be shown."""
        border = self._pending_border
        self._pending_border = None
        self._in_hydra_banner = False
        return [border] if border else []

    def _is_in_open_mpi_banner(self, line: str, border: str | None) -> bool:
        """Track Open MPI's hidden banners. ``border`` is the previous line, if that was a border."""
        if self._open_mpi_lines_left:
            if _OPEN_MPI_BORDER.match(line):
                self._open_mpi_lines_left = 0
            else:
                self._open_mpi_lines_left -= 1
            return True
        if border and border.startswith("-") and _EXPLAINED.match(line):
            self._open_mpi_lines_left = _LONGEST_BANNER
            return True
        return False

    def _is_in_hydra_banner(self, line: str, border: str | None) -> bool:
        """Track Hydra's banners. One ends at its closing border, or before any line that is not its own."""
        follows_hydra_border = border is not None and border.startswith("=")
        if not self._in_hydra_banner and not follows_hydra_border:
            return False
        is_banner_line = bool(_EXPLAINED.match(line) or _HYDRA.match(line))
        self._in_hydra_banner = is_banner_line and not line.startswith("==")
        return is_banner_line

    def _is_traceback(self, line: str) -> bool:
        if not self._in_traceback and not line.endswith(_TRACEBACK):
            return False
        tags = _TAGS.match(line)
        assert tags is not None
        source = tags[0].partition("] ")[0]
        text = line[tags.end() :]
        if text == _TRACEBACK and len(self._in_traceback) < _MAX_TRACEBACKS:
            self._in_traceback.add(source)
            return True
        inside = source in self._in_traceback
        if not text.startswith(" "):
            # The first line without indentation names the exception, and ends the traceback.
            self._in_traceback.discard(source)
        return inside
