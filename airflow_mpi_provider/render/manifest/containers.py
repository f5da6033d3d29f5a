"""A group's main container as the manifest has it, and what can be known of how it starts."""

import re
from dataclasses import replace
from pathlib import PurePosixPath

from airflow_mpi_provider.render.plan import Manifest
from airflow_mpi_provider.render.pods import literal
from airflow_mpi_provider.spec import tracking
from airflow_mpi_provider.spec.command_line import launch_part
from airflow_mpi_provider.spec.groups import Group
from airflow_mpi_provider.spec.manifest.references import reselected
from airflow_mpi_provider.spec.manifest.specs import ManifestSpec

_PROGRAMS = re.compile(r"sshd|(ba|da)?sh|sleep|tail|python[\d.]*")


def prepared(spec: ManifestSpec, group: Group, root_name: str) -> Group:
    """The group with a template that names its main container, runs the role's command and finds this run."""
    template = reselected(group.pod.template, spec.manifest.name, tracking.JOB, root_name)
    group = replace(group, pod=group.pod.model_copy(update={"template": template}))
    main = spec.replica_set(group).main
    command, args = spec.words(group)
    if command is not None:
        main.pop("args", None)
    for key, words in (("command", command), ("args", args)):
        if words is not None:
            main[key] = [literal(word) for word in words]
    template.setdefault("metadata", {}).setdefault("annotations", {})[tracking.MAIN_CONTAINER] = main["name"]
    return group


def hands_over(container: Manifest) -> bool:
    """Whether the image's ENTRYPOINT, if it has one, must be one that ends by running its arguments."""
    if container.get("command") or not container.get("args"):
        return False
    first = container["args"][0]
    return bool(launch_part([first]) or _PROGRAMS.fullmatch(PurePosixPath(first).name))


def is_opaque(container: Manifest) -> bool:
    """Whether only the image knows which program starts, so that nothing can be put before it."""
    return not container.get("command") and not hands_over(container)
