"""What the agent of 0.2.0 says in a job's log. Such a job may still be running, so this is a stored form.

That agent had no channel of its own. It printed its state, the start of each run, what the ranks' stacks
showed and, at the end, the result once more, all among the program's output.
"""

from collections.abc import Sequence
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from airflow_mpi_provider.agent.events import AgentState, Hang
from airflow_mpi_provider.agent.output.lines import CONTROL
from airflow_mpi_provider.job.stored.tracking import Record

_END = f"{CONTROL}end"
_STATE = f"{CONTROL}state "
_RUN = f"{CONTROL}run "
_HANG = f"{CONTROL}hang "
_ALIVE = f"{CONTROL}alive"
_RESULT = f"{CONTROL}result::"
_AGAIN = f"{CONTROL}again "
_STATES = TypeAdapter(AgentState)
_HANGS = TypeAdapter(Hang)


class Said(NamedTuple):
    """What one line of that agent means."""

    state: AgentState | None = None
    starts_run: bool = False
    shows_life: bool = False
    repeats_result: bool = False
    explains_failure: bool = False


def is_used_by(record: Record) -> bool:
    return record.roles is None and bool(record.job_id)


def without_end_marker(line: str) -> str:
    """Its script ended the output with a marker, even in the middle of a line."""
    return line if line == _END else line.removesuffix(_END)


def read(line: str, record: Record) -> Said:
    """:param line: starts with `CONTROL`."""
    if line.startswith(_STATE):
        try:
            return Said(state=_STATES.validate_json(line.removeprefix(_STATE)), shows_life=True)
        except ValidationError:
            return Said()
    starts_run = line.startswith(_RUN)
    return Said(
        starts_run=starts_run,
        shows_life=starts_run or (line == _ALIVE and not record.progress_pattern),
        repeats_result=line.startswith(_RESULT),
        explains_failure=line.startswith(_HANG),
    )


def last_run(lines: Sequence[str]) -> tuple[list[str], Hang | None]:
    """The lines since the last restart in place, and what the ranks' stacks showed then."""
    kept: list[str] = []
    hang = None
    for line in lines:
        if line.startswith(_RUN):
            kept = []
            hang = None
        elif line.startswith(_HANG):
            hang = _read_hang(line)
        else:
            kept.append(line.removeprefix(_AGAIN))
    return kept, hang


def _read_hang(line: str) -> Hang | None:
    try:
        return _HANGS.validate_json(line.removeprefix(_HANG))
    except ValidationError:
        return None
