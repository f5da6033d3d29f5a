"""Mistakes that only show in several parameters together."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from airflow_mpi_provider.job.spec.checkpoints import PREVIOUS_PATH
from airflow_mpi_provider.job.spec.code import USE_A_STORE, largest_parts
from airflow_mpi_provider.job.spec.files import MAX_FILES_BYTES, TOO_LARGE, largest, windows_script
from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.spec.problems import Problem
from airflow_mpi_provider.job.spec.shell_line import drops_arguments, executed

MAX_PODS = 10_000


def problems(spec: JobSpec) -> Iterator[Problem]:
    """The problems that any job can have, and then those of its framework. They are shown in this order."""
    groups = spec.groups()
    pods = sum(group.replicas for group in groups)
    yield from _too_many_pods(spec, pods)
    yield from _missing_image(spec, groups)
    yield from _oversized_files(spec)
    yield from _windows_scripts(spec, groups)
    yield from _files_at_mount_paths(spec, groups)
    yield from _checkpoints(spec, groups)
    yield from _scheduling(spec, pods)
    yield from _dropped_arguments(spec, groups)
    if spec.manifest:
        yield from _conflicts_with_manifest(spec)
    yield from spec.problems()


def _too_many_pods(spec: JobSpec, pods: int) -> Iterator[Problem]:
    if pods > MAX_PODS:
        yield Problem(spec.counts[0], f"the job would have {pods:,} pods, and the limit is {MAX_PODS:,}")


def _missing_image(spec: JobSpec, groups: Sequence[Group]) -> Iterator[Problem]:
    all_have_images = all(group.image or _template_has_image(group) for group in groups)
    if not all_have_images and not spec.is_local:
        yield Problem(
            "image",
            "is required: name an image that holds your program",
            depends_on=("image", "pod", *spec.roles, *spec.role_sets),
        )


def _oversized_files(spec: JobSpec) -> Iterator[Problem]:
    sizes = {path: len(file.content) for path, file in spec.files.items()}
    if spec.files_bytes > MAX_FILES_BYTES:
        yield Problem("files", f"{spec.files_bytes // 1024} KiB is too much: {TOO_LARGE}. {largest(sizes)}")
    elif spec.code and spec.code.archive and spec.has_large_code:
        try:
            is_stored = spec.stored_code is not None
        except ValueError as error:
            yield Problem("code", str(error))
            return
        if not is_stored:
            sizes |= largest_parts(spec.code.archive.survey)
            limit = f"{MAX_FILES_BYTES // 1024} KiB that a job can carry with its files"
            yield Problem("code", f"compressed, it is more than the {limit}; {USE_A_STORE}. {largest(sizes)}")


def _checkpoints(spec: JobSpec, groups: Sequence[Group]) -> Iterator[Problem]:
    if spec.checkpoints is None:
        return
    taken = set(spec.files)
    for group in groups:
        if group.hosts_ranks:
            taken.update(_mount_paths(spec, group))
    for path in spec.checkpoints.paths:
        if path in taken:
            yield Problem("checkpoints", f"it gives pods {path}, as a mount or a file does; drop that one")
    if spec.checkpoints.previous:
        for path in sorted(taken):
            if path.startswith(f"{PREVIOUS_PATH}/"):
                yield Problem("checkpoints", f"{PREVIOUS_PATH} is read-only, so {path} cannot be put there")


def _mount_paths(spec: JobSpec, group: Group) -> set[str]:
    containers = (group.pod.template or {}).get("spec", {}).get("containers", ())
    main: dict[str, Any] = next((each for each in containers if each.get("name") == "main"), {})
    if spec.manifest:
        main = spec.manifest.replica_set(group).main
    mounts = (*(group.pod.volume_mounts or ()), *main.get("volumeMounts", ()))
    return {*group.mounts, *(mount["mountPath"].rstrip("/") for mount in mounts)}


def _files_at_mount_paths(spec: JobSpec, groups: Sequence[Group]) -> Iterator[Problem]:
    for path in spec.files:
        if any(path in group.mounts for group in groups):
            yield Problem(f"files.{path}", "a mount has the same path; move one of them")


def _dropped_arguments(spec: JobSpec, groups: Sequence[Group]) -> Iterator[Problem]:
    programs = {group.program or spec.program for group in groups}
    if any(map(drops_arguments, programs)):
        yield Problem(
            "args",
            'would not reach the program in the shell line. Write "$@" where they belong, as in: python '
            """train.py "$@" | tee log. A `sh -c` of your own needs a name first: sh -c '… "$@"' sh""",
        )


def _conflicts_with_manifest(spec: JobSpec) -> Iterator[Problem]:
    role = spec.roles[0]
    for name in ("command", "args", "mpirun_args"):
        if getattr(spec, name, None):
            remedy = f'to replace a role\'s, give {role}={{"command": …}} or {role}={{"args": …}}'
            yield Problem(name, f"a manifest's commands stay; {remedy}")
    if spec.is_local:
        yield Problem("backend", "a manifest describes containers, so it needs a cluster; use auto")
    levels = {name: getattr(spec, name) for name in ("pod", *spec.roles)}
    for parameter in spec.role_sets:
        for name, role_set in getattr(spec, parameter).items():
            levels[f"{parameter}.{name}"] = role_set
    for path, level in levels.items():
        if level and level.template:
            yield Problem(f"{path}.template", "the manifest has the pod templates; put this there")


def _windows_scripts(spec: JobSpec, groups: Sequence[Group]) -> Iterator[Problem]:
    """Refuse a script with Windows line ends if a shell reads it or it is executed. Python can read one."""
    kinds = {f"files.{path}": windows_script(path, file.content) for path, file in spec.files.items()}
    if spec.code and spec.code.archive:
        kinds |= {f"code.{path}": kind for path, kind in spec.code.archive.windows_scripts.items()}
    if not any(kinds.values()):
        return
    lines = {spec.line(group) for group in groups}
    lines.add(("sh", "-c", spec.setup or ""))
    executed_names: set[str] = set()
    mentioned_names: set[str] = set()
    for line in lines:
        executed_names.update(executed(line))
        mentioned_names.update(re.findall(r"[^\s/;&|'\"]+", " ".join(line)))
    for path, kind in kinds.items():
        name = path.removeprefix("code.").rpartition("/")[2]
        refused_names = mentioned_names if kind == "shell" else executed_names
        if kind and name in refused_names:
            text = "has Windows line ends (CRLF), with which it cannot run; save it with LF, or run dos2unix"
            yield Problem(path, text)


def _template_has_image(group: Group) -> bool:
    containers = (group.pod.template or {}).get("spec", {}).get("containers", ())
    return any(isinstance(container, dict) and container.get("image") for container in containers)


def _scheduling(spec: JobSpec, pods: int) -> Iterator[Problem]:
    scheduling = spec.scheduling
    if scheduling is None:
        return
    if scheduling.volcano_queue and scheduling.gang != "volcano":
        yield Problem("scheduling.volcano_queue", 'needs "gang": "volcano"')
    if scheduling.min_available and not scheduling.gang:
        yield Problem("scheduling.min_available", 'needs a "gang" scheduler')
    if (scheduling.min_available or 0) > pods:
        yield Problem("scheduling.min_available", f"must not exceed the job's {pods} pods", spec.sizes)
