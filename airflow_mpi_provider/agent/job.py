"""What the agent is told of its job, and of the pod that it runs in."""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any, NamedTuple, Sequence

FENCE_SILENCE = 17.0
"""Seconds of silence after which a worker kills its ranks, since others may be about to take their place."""
LOST_SILENCE = 20.0
"""And after which the lead gives a worker up. One that has lost them all kills its own ranks then."""
LEAD_LOST_SILENCE = 22.0
"""And after which a worker ends, which tells the cluster that the lead is lost."""


class Job(NamedTuple):
    """The contents of agent.json. Times are seconds."""

    name: str
    lead: str
    """The host name that workers dial."""
    port: int
    groups: Sequence[tuple[str, int, int]]
    """The name, the number of pods and the ranks in each, of the lead and then of each group of workers."""
    key_file: str
    grace: float = 30
    patience: float = 0
    """How long to wait for the other pods; 0 is for ever."""
    run_limit: float | None = None
    stall_limit: float | None = None
    progress_patterns: Sequence[str] = ()
    """If there are any, only lines that match one, and metrics, show that the job is alive."""
    restart_on: Sequence[str | int] = ()
    restarts: int = 0
    """How many earlier attempts have used."""
    max_restarts: int = 0
    replaces_workers: bool = False
    keeps_workers: bool = False
    backoff_limit: int = 0
    own_line: bool = False
    """The user's launcher may outlive a rank that fails."""
    ranks: Any = None
    """How to start the ranks, if no launcher does: see `pod.Pod._start_ranks`."""
    secret_mounts: Sequence[str] = ()
    """The files and folders that come from Secrets, among them each entry of ``files``."""
    scripts: str = "/etc/airflow-mpi"
    folder: str = "/run/airflow-mpi"
    termination_log: str = "/dev/termination-log"

    @classmethod
    def read(cls, path: str) -> Job:
        with open(path) as file:
            return cls(**json.load(file))

    @property
    def workers(self) -> dict[str, int]:
        """Each worker's name, such as ``worker-0``, and its number of ranks."""
        return {f"{name}-{index}": slots for name, count, slots in self.groups[1:] for index in range(count)}

    def last_words(self, words: str, restarts: int) -> None:
        """Set the container's termination message. The count outlasts the lead's log there."""
        lines = [words, *([f"restarts {restarts}"] if restarts > self.restarts else [])]
        with contextlib.suppress(OSError):
            if os.path.exists(self.termination_log):
                with open(self.termination_log, "w") as file:
                    file.write("\n".join(lines))
