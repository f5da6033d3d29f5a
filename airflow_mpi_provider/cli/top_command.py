"""``airflow-mpi top``."""

import contextlib
import json
import sys
from argparse import Namespace
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import asdict
from typing import Any

from airflow_mpi_provider.agent.measures import Overview, Rank
from airflow_mpi_provider.cli import inputs, top_screen
from airflow_mpi_provider.cli.cluster_commands import named
from airflow_mpi_provider.cli.pipes import while_read
from airflow_mpi_provider.local.find import find_lead
from airflow_mpi_provider.runner.watch_ranks import View, watch_in_cluster, watch_locally

_RANKS_IN_A_PIPE = 32


async def top(arguments: Namespace) -> int:
    async with _source(arguments) as source, contextlib.aclosing(source) as views:
        if sys.stdout.isatty() and not (arguments.json or arguments.once or arguments.all):
            await _show_live(views)
            return 0
        view = await while_read(_first(views))
    if arguments.json:
        print(json.dumps(_as_json(view), indent=2))
    else:
        print("\n".join(top_screen.lines(view, None if arguments.all else _RANKS_IN_A_PIPE)))
    return 0


@contextlib.asynccontextmanager
async def _source(arguments: Namespace) -> AsyncIterator[AsyncGenerator[View, None]]:
    may_be_local = not arguments.conn_id and arguments.namespace in (None, "local")
    if may_be_local and (lead := find_lead(arguments.name)):
        yield watch_locally(arguments.name, lead)
        return
    async with inputs.cluster(arguments.conn_id) as backend:
        yield watch_in_cluster(backend, await named(backend, arguments.name, arguments))


async def _first(views: AsyncIterator[View]) -> View:
    view = await anext(views)
    while view.is_about_to_change:
        view = await anext(views)
    return view


async def _show_live(views: AsyncIterator[View]) -> None:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console()
    with Live(console=console, auto_refresh=False) as live:
        async for view in views:
            lines = top_screen.fitting(view, console.width, console.height - 1)
            live.update(Text("\n".join(lines), no_wrap=True, overflow="ellipsis"), refresh=True)


def _as_json(view: View) -> dict[str, Any]:
    overview = view.overview or Overview(at=0, rank_count=0)
    return {
        "name": view.name,
        "state": view.state,
        "restarts": view.restarts,
        "at": overview.at or None,
        "rank_count": overview.rank_count,
        "training": asdict(overview.training) if overview.training else None,
        "stragglers": [each.rank for each in overview.stragglers],
        "ranks": [_rank_as_json(rank, overview) for rank in overview.ranks],
    }


def _rank_as_json(rank: Rank, overview: Overview) -> dict[str, Any]:
    stack = None if rank.stack is None else overview.stacks[rank.stack]
    return asdict(rank) | {
        "line": stack.line if stack else None,
        "stack": list(stack.frames) if stack else [],
    }
