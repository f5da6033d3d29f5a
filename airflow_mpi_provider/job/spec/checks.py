"""Mistakes that only show in several parameters together."""

import re
from collections.abc import Iterator, Sequence

from airflow_mpi_provider.job.spec.files import MAX_FILES_BYTES, TOO_LARGE, largest, windows_script
from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.spec.problems import Problem
from airflow_mpi_provider.job.spec.shell_line import drops_arguments, executed

MAX_PODS = 10_000


def problems(spec: JobSpec) -> Iterator[Problem]:
    """Those that any job can have, and then its framework's."""
    groups = spec.groups()
    pods = sum(group.replicas for group in groups)
    if pods > MAX_PODS:
        yield Problem(spec.counts[0], f"the job would have {pods:,} pods, and the limit is {MAX_PODS:,}")
    if not all(group.image or _template_has_image(group) for group in groups) and not spec.is_local:
        yield Problem(
            "image",
            "is required: name an image that holds your program",
            ("image", "pod", *spec.roles, *spec.role_sets),
        )
    if (size := sum(map(len, (*spec.file_contents, *spec.requirements)))) > MAX_FILES_BYTES:
        sizes = {path: len(file.content) for path, file in spec.files.items()}
        most = largest(sizes | (spec.code.sizes if spec.code else {}))
        text = f"{size // 1024} KiB is too much, with code compressed: {TOO_LARGE}. {most}"
        yield Problem("files" if spec.files else "code", text)
    yield from _windows_scripts(spec, groups)
    for path in spec.files:
        if any(path in group.mounts for group in groups):
            yield Problem(f"files.{path}", "a mount has the same path; move one of them")
    yield from _scheduling(spec, pods)
    if any(map(drops_arguments, {group.program or spec.program for group in groups})):
        yield Problem(
            "args",
            'would not reach the program in the shell line. Write "$@" where they belong, as in: python '
            """train.py "$@" | tee log. A `sh -c` of your own needs a name first: sh -c '… "$@"' sh""",
        )
    if spec.manifest:
        yield from _beside_manifest(spec)
    yield from spec.problems()


def _beside_manifest(spec: JobSpec) -> Iterator[Problem]:
    role = spec.roles[0]
    for name in ("command", "args", "mpirun_args"):
        if getattr(spec, name, None):
            remedy = f'to replace a role\'s, give {role}={{"command": …}} or {role}={{"args": …}}'
            yield Problem(name, f"a manifest's commands stay; {remedy}")
    if spec.is_local:
        yield Problem("backend", "a manifest describes containers, so it needs a cluster; use auto")
    levels = {name: getattr(spec, name) for name in ("pod", *spec.roles)}
    levels |= {
        f"{sets}.{name}": each for sets in spec.role_sets for name, each in getattr(spec, sets).items()
    }
    for path, level in levels.items():
        if level and level.template:
            yield Problem(f"{path}.template", "the manifest has the pod templates; put this there")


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
        yield Problem("scheduling.min_available", f"must not exceed the job's {pods} pods", spec.sizes)
