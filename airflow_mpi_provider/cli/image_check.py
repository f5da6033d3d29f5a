"""Finding out whether an image can run a job across pods, and with which parameters."""

import re
from pathlib import Path
from typing import Any

from airflow_mpi_provider.job.stored.status import Cause, Status
from airflow_mpi_provider.job.stored.tracking import Attempt, new_job_id
from airflow_mpi_provider.runner.backend import Backend
from airflow_mpi_provider.runner.parsing.parse import parse_job
from airflow_mpi_provider.runner.reporter import Reporter
from airflow_mpi_provider.runner.run import run

Parameters = dict[str, Any]

_JOB: Parameters = {
    "workers": 2,
    "setup": 'echo "doctor: mpirun is $(! command -v mpirun >&2 || mpirun --version 2>&1 | head -n 1)"',
    "command": 'echo "doctor: a rank runs on $(uname -n)"',
    "max_restarts": 0,
    # The start includes pulling the image.
    "time_limits": {"queued": "1m", "start": "10m", "run": "3m"},
}
_IMPLEMENTATIONS = {"HYDRA": "MPICH", "Intel": "Intel"}
_SMALL = {"cpu": "500m", "memory": "512Mi"}
_NOT_ROOT = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
_NO_PRIVILEGES = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


async def check_image(backend: Backend, given: Parameters) -> tuple[bool, str]:
    """Run a two-worker job with these parameters. Returns whether it worked, and what to tell the user."""
    tried: list[Parameters] = [{}]
    while True:
        needs = tried[-1]
        outcome, output = await _run(backend, _JOB | given | needs)
        if not (error := outcome.error()):
            break
        learnt = needs | _suggested_parameters(outcome, output)
        if learnt in tried:
            return False, f"Image {given['image']} could not run a job. {error}"
        tried.append(learnt)
    hosts = set(re.findall(r"doctor: a rank runs on (\S+)", output))
    if len(hosts) != 2:
        return False, f"Image {given['image']} ran ranks on {len(hosts)} of 2 workers. Its output:\n{output}"
    advice = "".join(f"\nIts jobs need {name}={value!r}." for name, value in needs.items() if value)
    return True, f"Image {given['image']} ran a rank on each of 2 workers ({outcome.job.backend}).{advice}"


async def _run(backend: Backend, params: Parameters) -> tuple[Status, str]:
    spec = parse_job(None, {"kind": "mpi"} | params, Path())
    attempt = Attempt(job_id=new_job_id())
    lines: list[str] = []
    try:
        return await run(backend, spec, attempt, Reporter(output=lines.extend)), "\n".join(lines)
    finally:
        for ref in await backend.find(attempt.job_id, spec.namespace):
            await backend.delete(ref)


def _suggested_parameters(outcome: Status, output: str) -> Parameters:
    """Parameters that may help, where the failure lies with our guesses rather than with the image."""
    if outcome.cause is Cause.REJECTED and "violates PodSecurity" in outcome.reason:
        return _as_user(_NOT_ROOT)
    if outcome.cause is Cause.REJECTED and "has runAsNonRoot and image" in outcome.reason:
        return _as_user(_NOT_ROOT | {"runAsUser": 1000})
    if outcome.cause is Cause.REJECTED and ": must specify " in outcome.reason:
        return {"resources_per_worker": _SMALL, "launcher": {"resources": _SMALL}}
    if re.search(r"doctor: mpirun is $", output, re.MULTILINE):
        return {"kind": "pytorch", "launcher": None}
    for word, implementation in _IMPLEMENTATIONS.items():
        if f"doctor: mpirun is {word}" in output:
            return {"mpi_implementation": implementation}
    return {}


def _as_user(context: Parameters) -> Parameters:
    return {"pod": {"security_context": context, "container_security_context": _NO_PRIVILEGES}}
