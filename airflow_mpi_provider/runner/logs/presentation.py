"""One pod's whole lines, sorted for a reader: which to show, and which are a traceback."""

import re
from collections.abc import Collection, Iterator

from airflow_mpi_provider.runner.logs.lines import RANK_TAG

_RULE = re.compile(r"-{50,}$")
# How Open MPI opens the banners whose facts are in the failure report.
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
        self._rule: str | None = None
        """Held until the next line shows what it opens."""
        self._banner_lines = 0
        self._in_traceback: set[str] = set()

    def sort(self, line: str) -> Iterator[tuple[bool, str]]:
        """The lines to show now, each with whether it is part of a traceback."""
        if tag := RANK_TAG.match(line):
            if self._ranks is None or int(tag[1]) in self._ranks:
                yield self._is_traceback(line), line
            return
        rule, self._rule = self._rule, None
        if self._banner_lines:
            self._banner_lines = 0 if _RULE.match(line) else self._banner_lines - 1
        elif rule and (_EXPLAINED.match(line) or (rule[0] == "=" and _HYDRA.match(line))):
            self._banner_lines = _LONGEST_BANNER if rule[0] == "-" else 0
            self._rule = None if rule[0] == "-" or line[:2] == "==" else "="
        else:
            yield from [(False, rule)] if rule and rule != "=" else []
            if _RULE.match(line) or (line[:2] == "==" and _HYDRA.match(line)):
                self._rule = line
            elif not _HYDRA.match(line):
                yield self._is_traceback(line), line

    def close(self) -> list[str]:
        rule, self._rule = self._rule, None
        return [rule] if rule and rule != "=" else []

    def _is_traceback(self, line: str) -> bool:
        if not self._in_traceback and not line.endswith(_TRACEBACK):
            return False
        tags = _TAGS.match(line)
        assert tags is not None
        source, text = tags[0].partition("] ")[0], line[tags.end() :]
        if text == _TRACEBACK and len(self._in_traceback) < _MAX_TRACEBACKS:
            self._in_traceback.add(source)
            return True
        inside = source in self._in_traceback
        if not text.startswith(" "):
            self._in_traceback.discard(source)  # This one names the exception.
        return inside
