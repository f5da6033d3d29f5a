"""How far the logs of many jobs have been shown, kept with one write for hundreds of them.

A job's own progress is saved seldom, since a successor can read its log again. To know which of those lines
have been shown, it finds an annotation on one of the jobs that it watches anyway. If that job has been
deleted meanwhile, the lines are shown twice.
"""

import asyncio
import contextlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.job.stored.status import Cursor, JobRef
from airflow_mpi_provider.kubernetes.backend.select_controller import root_resource
from airflow_mpi_provider.kubernetes.client.client import Client
from airflow_mpi_provider.kubernetes.client.resources import Resource
from airflow_mpi_provider.kubernetes.controllers import controller_of

_SHORTEST_PAUSE = 5.0
_LONGEST_PAUSE = 30.0
_CURSORS_PER_WRITE = 400
"""How many cursors one annotation holds. Each takes about 160 bytes."""


@dataclass(frozen=True, slots=True)
class _Scope:
    """The jobs that one watch shows. Their positions can be kept on any one of them."""

    namespace: str
    resource: Resource


@dataclass(frozen=True, slots=True)
class _Position:
    reader: str
    cursors: Mapping[str, Cursor]


@dataclass(slots=True)
class _Batch:
    """The positions of one write."""

    holder: JobRef
    """The job that gets the annotation."""
    positions: dict[JobRef, _Position] = field(default_factory=dict)
    cursor_count: int = 0

    def annotation(self) -> str:
        document = {}
        for ref, position in self.positions.items():
            cursors = {pod: [cursor.timestamp, cursor.count] for pod, cursor in position.cursors.items()}
            document[_key(ref, position.reader)] = cursors
        return json.dumps(document, separators=(",", ":"))


class Positions:
    def __init__(self) -> None:
        self._by_scope: dict[_Scope, dict[JobRef, _Position]] = {}
        self._changed: set[_Scope] = set()
        self._writer: asyncio.Task[None] | None = None

    def note(self, client: Client, ref: JobRef, reader: str, cursors: Mapping[str, Cursor] | None) -> None:
        """Have these cursors written soon. With None, the job is left out of later writes."""
        scope = _Scope(ref.namespace, root_resource(controller_of(ref)))
        positions = self._by_scope.setdefault(scope, {})
        if cursors is None:
            positions.pop(ref, None)
            return
        positions[ref] = _Position(reader, cursors)
        self._changed.add(scope)
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write_while_changing(client))

    def close(self) -> None:
        if self._writer:
            self._writer.cancel()

    async def _write_while_changing(self, client: Client) -> None:
        pause = _SHORTEST_PAUSE
        while self._changed:
            await asyncio.sleep(pause)
            pause = min(_LONGEST_PAUSE, pause * 1.5)
            changed = self._changed
            self._changed = set()
            for scope in changed:
                for batch in _batches(self._by_scope[scope]):
                    await _write(client, scope, batch)


async def _write(client: Client, scope: _Scope, batch: _Batch) -> None:
    change = {"metadata": {"annotations": {tracking.POSITIONS: batch.annotation()}}}
    # Without it a successor repeats some lines, which is no reason to stop watching.
    with contextlib.suppress(ClusterError):
        await client.patch(scope.resource, scope.namespace, batch.holder.name, batch.holder.uid, change)


def _batches(positions: dict[JobRef, _Position]) -> list[_Batch]:
    """Each batch is held by the first of its own jobs, which stays the same while that job is watched."""
    batches: list[_Batch] = []
    for ref, position in positions.items():
        count = len(position.cursors)
        if count == 0:
            continue
        if not batches or batches[-1].cursor_count + count > _CURSORS_PER_WRITE:
            batches.append(_Batch(holder=ref))
        batches[-1].positions[ref] = position
        batches[-1].cursor_count += count
    return batches


def _key(ref: JobRef, reader: str) -> str:
    return f"{ref.uid}/{reader}"


def noted(annotations: Iterable[str], ref: JobRef, reader: str) -> dict[str, Cursor]:
    """For each pod of this job, the furthest cursor in any of these annotations."""
    key = json.dumps(_key(ref, reader)) + ":"
    found: list[tuple[str, int, str]] = []
    for text in annotations:
        # An annotation that lacks the job, or is damaged, is skipped.
        with contextlib.suppress(ValueError, AttributeError, TypeError):
            # An annotation holds hundreds of jobs, so only the value after this job's key is decoded.
            cursors, _ = json.JSONDecoder().raw_decode(text, text.index(key) + len(key))
            found += [(str(timestamp), int(count), pod) for pod, (timestamp, count) in cursors.items()]
    return {pod: Cursor(timestamp=timestamp, count=count) for timestamp, count, pod in sorted(found)}
