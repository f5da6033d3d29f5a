"""What makes two jobs the same training, so that one may resume from the checkpoints of the other."""

import json
from typing import TYPE_CHECKING, Any

from airflow_mpi_provider.job.spec import digest
from airflow_mpi_provider.job.spec.groups import Group

if TYPE_CHECKING:
    from airflow_mpi_provider.job.spec.job import JobSpec

_OF_A_CONTAINER = ("image", "command", "args", "env", "envFrom")


def training_digest(spec: "JobSpec") -> str:
    """A hash of the programs and of all that they are given. Resources, placement and size are no part of it.

    It is stored, so a release that changes it for an unchanged task would leave that task's checkpoints.
    """
    # A job of one pod has no group for the others, so equal programs count once, whatever their roles.
    programs = {json.dumps(_program(spec, group), sort_keys=True) for group in spec.groups()}
    code = spec.code and [spec.code.git, spec.code.ref, spec.code.rsync]
    own_spec, content_hashes = digest.users_part(spec)
    assignments = [word for word in getattr(spec, "mpirun_args", ()) if "=" in word]
    described = [
        sorted(programs),
        spec.setup,
        spec.requirements,
        assignments,
        code,
        sorted(own_spec.files),
        content_hashes,
    ]
    return digest.sha256(json.dumps(described).encode())[:32]


def _program(spec: "JobSpec", group: Group) -> dict[str, Any]:
    containers = (group.pod.template or {}).get("spec", {}).get("containers", ())
    return {
        "image": group.image,
        # A function's command starts our own program.
        "line": () if digest.is_function(spec) else spec.line(group),
        "variables": {name: each.model_dump(exclude_none=True) for name, each in group.env_vars.items()},
        "env_from": group.pod.env_from,
        "containers": [[container.get(key) for key in _OF_A_CONTAINER] for container in containers],
    }
