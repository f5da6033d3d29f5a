"""Our job, as the command line runs it, and what its agent says about the faults."""

import asyncio
import json
import os
import sys
from pathlib import Path

import sandbox
from airflow_mpi_provider.agent import channel
from airflow_mpi_provider.agent.events import AgentState
from airflow_mpi_provider.kubernetes.client.client import Client
from airflow_mpi_provider.kubernetes.client.resources import PODS, Json
from airflow_mpi_provider.runner.logs.agent_events import EventLines
from benchmarks.healing import placement
from benchmarks.healing.cases import STALL_SECONDS, Case
from benchmarks.healing.shared_folder import COMMAND, CRASH_CODE, MOUNT
from benchmarks.plain_jobs import MPI_IMAGE, TORCH_IMAGE
from benchmarks.testbed import note
from sandbox.layout import CHECKOUT

_CLI = "import sys; from airflow_mpi_provider.cli.main import main; sys.exit(main())"
_MAX_RESTARTS = 100


async def run(case: Case, namespace: str, folder: Path) -> None:
    await follow(str(case), _job(case, namespace, folder), folder)


async def follow(name: str, job: Json, folder: Path) -> None:
    """Run a job that never ends through the command line, until this is cancelled."""
    job_file = folder / "job.json"
    job_file.write_text(json.dumps(job))
    log = folder / "run.log"
    with log.open("wb") as output:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", _CLI, "run", job_file, "--backend", "native"),
            cwd=CHECKOUT,
            env=os.environ | {"KUBECONFIG": str(sandbox.KUBECONFIG)},
            stdout=output,
            stderr=output,
        )
    try:
        await process.wait()
        note(f"{name}: the job has ended. Its log ends with:\n{log.read_text()[-3000:]}")
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


def _job(case: Case, namespace: str, folder: Path) -> Json:
    return {
        "kind": case.kind,
        "image": MPI_IMAGE if case.kind == "mpi" else TORCH_IMAGE,
        "workers": 2,
        "command": COMMAND,
        "namespace": namespace,
        "mounts": {MOUNT: {"host_path": str(folder)}},
        "worker": placement.of_workers(case),
        "time_limits": {"stall": STALL_SECONDS},
        "restart_on": [CRASH_CODE, "stall"],
        "max_restarts": _MAX_RESTARTS,
    }


async def noticed_at(admin: Client, namespace: str, lead: str, began: float) -> float | None:
    """When the agent noticed the fault that began then, if this lead knows of it."""
    path = f"{PODS.path(namespace, lead)}/log"
    params = {"container": channel.CONTAINER}
    async with admin.http.stream(path, "read the agent's events", params, lasting=False) as response:
        log = await response.text()
    event_lines = EventLines(lead)
    events = [event_lines.feed(line) for line in log.splitlines() if line.startswith(event_lines.line_start)]
    faults = [fault for event in events if isinstance(event, AgentState) for fault in event.faults]
    return min((fault.at for fault in faults if fault.at >= began), default=None)
