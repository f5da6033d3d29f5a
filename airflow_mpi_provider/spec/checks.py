"""Mistakes that only show in several parameters together."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from airflow_mpi_provider.spec.command_line import literal_ranks, places_ranks_itself
from airflow_mpi_provider.spec.groups import Group
from airflow_mpi_provider.spec.jobs import JobSpec, LaunchedSpec, MXNetSpec
from airflow_mpi_provider.spec.kinds import KINDS
from airflow_mpi_provider.spec.shell_line import drops_arguments, executed
from airflow_mpi_provider.spec.shipped import MAX_SHIPPED_BYTES, TOO_LARGE, largest, windows_script

MAX_PODS = 10_000
_ROLES = ("launcher", "worker", "master", "worker_sets", "scheduler", "server")
SIZES = ("workers", "servers", "slots_per_worker", "resources_per_worker", *_ROLES)


class Problem(NamedTuple):
    path: str
    text: str
    depends_on: tuple[str, ...] = ()
    """Parameters without which this may be no problem at all."""


NO_MXNET_RETRIES = Problem("backoff_limit", "MXNet cannot take back a failed role; use the task's retries")


def problems(spec: JobSpec) -> Iterator[Problem]:
    yield from common_problems(spec)
    yield from lost_arguments(map(spec.line, spec.groups()))
    if isinstance(spec, LaunchedSpec):
        yield from _launching(spec)
    if isinstance(spec, MXNetSpec):
        yield from _mxnet(spec)


def common_problems(spec: JobSpec) -> Iterator[Problem]:
    """Those that hold for a manifest too."""
    groups = spec.groups()
    pods = sum(group.replicas for group in groups)
    if pods > MAX_PODS:
        path = "worker_sets" if spec.kind == "chainer" else "workers"
        yield Problem(path, f"the job would have {pods:,} pods, and the limit is {MAX_PODS:,}")
    if not all(group.image or _template_has_image(group) for group in groups) and spec.backend != "local":
        yield Problem(
            "image", "is required: name an image that holds your program", ("image", "pod", *_ROLES)
        )
    if (size := sum(map(len, spec.shipped))) > MAX_SHIPPED_BYTES:
        sizes = {path: len(file.content) for path, file in spec.files.items()}
        most = largest(sizes | (spec.code.sizes if spec.code else {}))
        text = f"{size // 1024} KiB is too much, with code compressed: {TOO_LARGE}. {most}"
        yield Problem("files" if spec.files else "code", text)
    yield from _windows_scripts(spec, groups)
    for path in spec.files:
        if any(path in group.mounts for group in groups):
            yield Problem(f"files.{path}", "a mount has the same path; move one of them")
    yield from _scheduling(spec, pods)
    if isinstance(spec, MXNetSpec):
        yield from _overrides(spec)


def lost_arguments(lines: Iterable[tuple[str, ...]]) -> Iterator[Problem]:
    if any(map(drops_arguments, set(lines))):
        yield Problem(
            "args",
            'would not reach the program in the shell line. Write "$@" where they belong, as in: python '
            """train.py "$@" | tee log. A `sh -c` of your own needs a name first: sh -c '… "$@"' sh""",
        )


def _windows_scripts(spec: JobSpec, groups: Sequence[Group]) -> Iterator[Problem]:
    """Python reads such a file, so only one that a shell reads or that is started itself is refused."""
    found = {f"files.{path}": windows_script(path, file.content) for path, file in spec.files.items()}
    found |= {f"code.{path}": kind for path, kind in (spec.code.windows_scripts if spec.code else {}).items()}
    if not any(found.values()):
        return
    lines = {*map(spec.line, groups), ("sh", "-c", spec.setup or "")}
    started = {name for line in lines for name in executed(line)}
    named = set(re.findall(r"[^\s/;&|'\"]+", " ".join(word for line in lines for word in line)))
    for path, kind in found.items():
        name = path.removeprefix("code.").rpartition("/")[2]
        if kind and name in (named if kind == "shell" else started):
            text = "has Windows line ends (CRLF), with which it cannot run; save it with LF, or run dos2unix"
            yield Problem(path, text)


def _template_has_image(group: Group) -> bool:
    containers = (group.pod.template or {}).get("spec", {}).get("containers", ())
    return any(isinstance(container, dict) and container.get("image") for container in containers)


def _scheduling(spec: JobSpec, pods: int) -> Iterator[Problem]:
    if (scheduling := spec.scheduling) is None:
        return
    if scheduling.volcano_queue and scheduling.gang != "volcano":
        yield Problem("scheduling.volcano_queue", 'needs "gang": "volcano"')
    if scheduling.min_available and not scheduling.gang:
        yield Problem("scheduling.min_available", 'needs a "gang" scheduler')
    if (scheduling.min_available or 0) > pods:
        yield Problem("scheduling.min_available", f"must not exceed the job's {pods} pods", SIZES)


def _launching(spec: LaunchedSpec) -> Iterator[Problem]:
    lead = KINDS[spec.kind].lead
    if spec.launch_line:
        for name in ("command", "args", "mpirun_args"):
            if getattr(spec, name):
                yield Problem(name, f"has no effect beside {lead}.command, which is the whole line; drop one")
    elif spec.lead and spec.lead.args:
        yield Problem(f"{lead}.args", f"needs {lead}.command; arguments for each rank go in args")
    elif spec.command is None:
        yield Problem(
            "command", f"is required: what each rank runs (or give {lead}.command)", ("command", lead)
        )
    line = spec.launch_line or ("mpirun", *spec.mpirun_args)
    if (ranks := literal_ranks(line) or 0) > spec.slots and not places_ranks_itself(line):
        yield Problem(
            f"{lead}.command" if spec.launch_line else "mpirun_args",
            f"asks for {ranks} ranks, but the job has {spec.slots} slot(s); add workers or lower -np",
            SIZES,
        )


def _mxnet(spec: MXNetSpec) -> Iterator[Problem]:
    if idle := dict.fromkeys(group.role for group in spec.groups() if not group.program):
        yield Problem("command", f"is required, since {' and '.join(idle)} have none", ("command", *_ROLES))
    if spec.backoff_limit:
        yield NO_MXNET_RETRIES


def _overrides(spec: MXNetSpec) -> Iterator[Problem]:
    for name, role, count in (("server", spec.server, spec.servers), ("worker", spec.worker, spec.workers)):
        for index in role.overrides if role else ():
            if index >= count:
                yield Problem(f"{name}.overrides.{index}", f"indices run from 0 to {count - 1}", SIZES)
