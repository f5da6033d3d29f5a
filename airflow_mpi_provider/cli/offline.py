"""The commands that need no cluster."""

import json
import sys
from argparse import Namespace

import yaml

from airflow_mpi_provider.cli import inputs
from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.render import job as rendering
from airflow_mpi_provider.render.plan import Target
from airflow_mpi_provider.render.redact import shown
from airflow_mpi_provider.spec.kinds import KINDS
from airflow_mpi_provider.spec.shape import describe
from airflow_mpi_provider.spec.tracking import Attempt


class _Dumper(yaml.SafeDumper):
    """Writes scripts as blocks, and repeats itself rather than use anchors."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


async def render(arguments: Namespace) -> int:
    spec, _ = inputs.job(arguments)
    kind, namespace = KINDS[spec.kind], spec.namespace or "default"
    version = arguments.api_version and arguments.api_version.rpartition("/")[2]
    if version and version not in kind.versions:
        raise InvalidJobError(f"--api-version: {kind.api_kind} is rendered as {' or '.join(kind.versions)}.")
    if spec.backend == "local":
        raise InvalidJobError("A local job has no manifests. Give --backend kubeflow or --backend native.")
    target = Target("native" if spec.backend == "native" else "kubeflow", namespace, version)
    if spec.backend == "auto" and (obstacle := rendering.inexpressible(spec, target)):
        print(
            f"Rendering native Jobs, since {kind.api_kind} cannot express this: {obstacle}", file=sys.stderr
        )
        target = Target("native", namespace)
    # A fixed id, so that the same file prints the same text.
    plan = rendering.render(spec, Attempt(job_id="0" * 32), target)
    print(describe(spec), *(f"Warning: {each}" for each in spec.warnings), sep="\n", file=sys.stderr)
    yaml.dump_all(shown(plan), sys.stdout, _Dumper, sort_keys=False, allow_unicode=True, width=1000)
    return 0


async def schema(_: Namespace) -> int:
    from airflow_mpi_provider.spec.schema import job_file_schema

    print(json.dumps(job_file_schema(), indent=2))
    return 0
