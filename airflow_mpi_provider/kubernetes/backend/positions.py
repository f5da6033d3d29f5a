"""How far the logs of many jobs have been shown, kept with one write for hundreds of them.

A job's own progress is saved seldom, since a successor can read its log again. To know which of those lines
have been shown, it finds an annotation on one of the jobs that it watches anyway. If that job has been
deleted meanwhile, the lines are shown twice.
"""

import asyncio
import contextlib
import json
from collections.abc import Iterable, Mapping

from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.job.stored.status import Cursor, JobRef
from airflow_mpi_provider.kubernetes.backend.select_controller import root_resource
from airflow_mpi_provider.kubernetes.client.client import Client
from airflow_mpi_provider.kubernetes.controllers import controller_of

_QUICKEST, _SLOWEST = 5.0, 30.0
_PER_WRITE = 400
"""Cursors, of about 160 bytes each."""

_Entries = dict[JobRef, tuple[str, Mapping[str, Cursor]]]


class Positions:
    def __init__(self) -> None:
        self._by_watch: dict[tuple[str, str, str], _Entries] = {}
        self._changed: set[tuple[str, str, str]] = set()
        self._writer: asyncio.Task[None] | None = None

    def note(self, client: Client, ref: JobRef, reader: str, cursors: Mapping[str, Cursor] | None) -> None:
        controller = controller_of(ref)
        watch = (ref.namespace, controller.api_version, controller.plural)
        entries = self._by_watch.setdefault(watch, {})
        if cursors is None:
            entries.pop(ref, None)
            return
        entries[ref] = reader, cursors
        self._changed.add(watch)
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write(client))

    def close(self) -> None:
        if self._writer:
            self._writer.cancel()

    async def _write(self, client: Client) -> None:
        pause = _QUICKEST
        while self._changed:
            await asyncio.sleep(pause)
            pause = min(_SLOWEST, pause * 1.5)
            changed, self._changed = self._changed, set()
            for holder, text in [batch for watch in changed for batch in _batches(self._by_watch[watch])]:
                change = {"metadata": {"annotations": {tracking.POSITIONS: text}}}
                # Without it a successor repeats some lines, which is no reason to stop watching.
                with contextlib.suppress(ClusterError):
                    await client.patch(
                        root_resource(controller_of(holder)),
                        holder.namespace,
                        holder.name,
                        holder.uid,
                        change,
                    )


def _batches(entries: _Entries) -> list[tuple[JobRef, str]]:
    """Each goes on the first of its own jobs, which stays the same for as long as that is watched."""
    batches: list[tuple[JobRef, dict[str, object]]] = []
    size = _PER_WRITE
    for ref, (reader, cursors) in entries.items():
        if (size := size + len(cursors)) > _PER_WRITE:
            batches.append((ref, {}))
            size = len(cursors)
        if batches:
            batches[-1][1][f"{ref.uid}/{reader}"] = {
                pod: [at.timestamp, at.count] for pod, at in cursors.items()
            }
    return [(holder, json.dumps(batch, separators=(",", ":"))) for holder, batch in batches]


def noted(annotations: Iterable[str], ref: JobRef, reader: str) -> dict[str, Cursor]:
    """The furthest that any of them says."""
    key, found = json.dumps(f"{ref.uid}/{reader}") + ":", list[tuple[str, int, str]]()
    for text in annotations:
        with contextlib.suppress(ValueError, AttributeError, TypeError):
            own, _ = json.JSONDecoder().raw_decode(text, text.index(key) + len(key))
            found += [(str(timestamp), int(count), pod) for pod, (timestamp, count) in own.items()]
    return {pod: Cursor(timestamp=timestamp, count=count) for timestamp, count, pod in sorted(found)}
