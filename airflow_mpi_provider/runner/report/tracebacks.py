"""The Python exceptions that processes died of."""

import re
from dataclasses import dataclass

from airflow_mpi_provider.runner.report.rank_output import Line, split_by_rank

_OPENING = re.compile(r'Traceback \(most recent call last\):$|^  File "[^"]{1,500}", line \d{1,9}$')
_EXCEPTION = re.compile(r"(?:[A-Za-z_][\w<>]{0,80}\.){0,12}_?[A-Za-z]\w{0,80}(?::(?: |$)|$)")
_EXCEPTION_NAME = re.compile(
    r"(?:Error|Exception|Interrupt|Exit|Iteration|Timeout|Warning)\w{0,20}(?::|$)|\.[a-z]{0,9}error:"
)
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_ATTEMPT = re.compile(r"(?:KeyError|AttributeError|StopIteration|_?queue\.Empty)\b")
_LAUNCHERS_OWN = re.compile(
    r"[\w.]{0,80}\b(?:ChildFailedError|SignalException|CalledProcessError: .{0,200}torch)"
)
"""These only say that a process below has failed."""
_LAUNCHERS_LOG = re.compile(
    r"(?:[EWI]\d{4} |ERROR:|WARNING:|\[\d{4}-\d\d-).{0,200}(?:distributed[./]elastic|launch\.py)"
)
_GROUP_MARGIN = "  | "

_LINES_AFTER = 25
"""An exception's message may have many lines, and exit handlers print too. A process that said more than this
after a traceback had caught the exception and carried on."""


@dataclass(frozen=True)
class PrintedException:
    position: int
    rank: int | None
    exception: str
    """The first line of the exception: its class and message."""
    followed_by_output: tuple[str, ...]
    """What the same rank printed afterwards."""
    host: str | None = None
    causes: tuple[str, ...] = ()
    """The exceptions that it was raised from or while handling, the first one first."""

    @property
    def chain(self) -> str:
        """The first of a chain is the cause, unless the program had only tried something else before."""
        first = next((cause for cause in self.causes if not _ATTEMPT.match(cause)), None)
        return f"{first}, and then {self.exception}" if first and first != self.exception else self.exception

    @property
    def text(self) -> str:
        return "\n".join((*self.causes, self.exception, *self.followed_by_output))


def last_exception(output: list[str]) -> str | None:
    """The last exception that any rank printed, however long it carried on afterwards."""
    raised = find_exceptions(split_by_rank(output).lines, followed_by_output=len(output))
    return raised[-1].exception if raised else None


def find_exceptions(lines: list[Line], followed_by_output: int = _LINES_AFTER) -> list[PrintedException]:
    """The exceptions among each rank's last output, in the order of their appearance."""
    sources: dict[tuple[int | None, str | None], list[Line]] = {}
    for line in lines:
        if not _LAUNCHERS_LOG.match(line.text):
            sources.setdefault((line.rank, line.host), []).append(line)
    found: list[PrintedException] = []
    for (rank, _), own in sources.items():
        raised = [
            each for each in _exceptions(own, followed_by_output) if not _LAUNCHERS_OWN.match(each.exception)
        ]
        # Untagged lines may come from any number of ranks, each with an exception of its own.
        found += raised if rank is None else raised[-1:]
    return sorted(found, key=lambda raised: raised.position)


def _exceptions(lines: list[Line], longest_afterword: int) -> list[PrintedException]:
    ends: list[tuple[int, int, str]] = []
    chains: dict[int, tuple[str, ...]] = {}
    opened: list[int] = []
    chained_to = None
    for index, line in enumerate(lines):
        text = line.text.removeprefix(_GROUP_MARGIN)
        if _OPENING.search(text[-600:]):
            if text.endswith(":") or not opened:
                opened.append(line.position if chained_to is None else chained_to)
            chained_to = None
        elif text.startswith(_CHAINED) and ends:
            _, chained_to, cause = ends.pop()
            chains[chained_to] = (*chains.get(chained_to, ()), cause)[:10]
        elif opened and _is_exception(text, follows_frame=lines[index - 1].text.startswith("  ")):
            ends.append((index, opened.pop(0), text))

    found: list[PrintedException] = []
    limit = len(lines)
    for index, position, text in reversed(ends):
        followed_by_output = _program_lines(
            lines[index + 1 : limit], next_traceback=found[-1].position if found else None
        )
        if len(followed_by_output) > longest_afterword:
            break
        line = lines[index]
        found.append(
            PrintedException(
                position, line.rank, text, followed_by_output, line.host, chains.get(position, ())
            )
        )
        limit = index
    return found[::-1]


def _is_exception(text: str, *, follows_frame: bool) -> bool:
    """Ordinary output can land inside a traceback, so a line has to look the part."""
    if not (start := _EXCEPTION.match(text)):
        return False
    last_name = start[0].rpartition(".")[2].lstrip("_")
    return bool(_EXCEPTION_NAME.search(start[0])) or (follows_frame and last_name[:1].isupper())


def _program_lines(lines: list[Line], next_traceback: int | None) -> tuple[str, ...]:
    """Up to the launcher's first banner or the next traceback."""
    words = []
    for line in lines:
        if line.text.startswith(("-" * 40, "=" * 40)) or (next_traceback and line.position >= next_traceback):
            break
        words.append(line.text)
    return tuple(words)
