"""The measured columns of the ranks' table."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from airflow_mpi_provider.agent import units
from airflow_mpi_provider.agent.measures import Rank
from airflow_mpi_provider.ui import words


class Column(NamedTuple):
    title: str
    meaning: str
    read: Callable[[Rank], float | None]
    words: Callable[[Any], str]

    def text(self, rank: Rank) -> str:
        value = self.read(rank)
        return "\N{EN DASH}" if value is None else self.words(value)


def _rate_while_running(rank: Rank) -> float | None:
    return rank.steps_per_second if rank.is_running else None


_STEP_COLUMNS = (
    Column("Steps", "Optimizer steps since the rank started", lambda rank: rank.steps, words.value),
    Column("Steps/s", "Optimizer steps a second", _rate_while_running, words.rate),
)
_COLUMNS = (
    Column(
        "Waiting",
        "The share of its time in which it waits for other ranks or for a GPU",
        lambda rank: rank.waiting_share,
        lambda share: words.percent(100 * share),
    ),
    Column("GPU", "The utilization of its GPUs", lambda rank: rank.gpu_utilization, words.percent),
    Column("GPU memory", "What it holds on its GPUs", lambda rank: rank.gpu_memory_bytes, units.size),
    Column("CPU", "How many processor cores it keeps busy", lambda rank: rank.cpus, words.cores),
    Column("Memory", "What its processes hold", lambda rank: rank.memory_bytes or None, units.size),
)


def measured_columns(ranks: Sequence[Rank]) -> list[Column]:
    """The columns in which some rank has a value. A program without an optimizer gets none for steps."""
    columns = (*_STEP_COLUMNS, *_COLUMNS) if any(rank.steps for rank in ranks) else _COLUMNS
    return [column for column in columns if any(column.read(rank) is not None for rank in ranks)]
