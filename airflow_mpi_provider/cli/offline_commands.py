"""The commands that need no cluster."""

import json
import sys
from argparse import Namespace

import yaml

from airflow_mpi_provider.cli import inputs
from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.job.spec.summary import describe
from airflow_mpi_provider.job.stored.tracking import Attempt
from airflow_mpi_provider.kubernetes import renderer as rendering
from airflow_mpi_provider.kubernetes.controllers.base import CustomController
from airflow_mpi_provider.kubernetes.renderer import Target


class _Dumper(yaml.SafeDumper):
    """Writes scripts as blocks, and repeats itself rather than use anchors."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


async def render(arguments: Namespace) -> int:
    spec = inputs.job(arguments).spec
    namespace = spec.namespace or "default"
    version = arguments.api_version
    if version:
        version = version.rpartition("/")[2]
    try:
        wanted = Target("kubeflow", namespace, version).controller(spec)
    except InvalidJobError as error:
        raise InvalidJobError(f"--api-version: {error}") from None
    if spec.is_local:
        raise InvalidJobError("A local job has no manifests. Give --backend kubeflow or --backend native.")
    controller = wanted if isinstance(wanted, CustomController) else None
    target, why = rendering.choose_target(spec, namespace, controller)
    if spec.backend == "auto" and not target.version:
        print(f"Rendering native Jobs, {why}", file=sys.stderr)
    # The id is fixed, so that the same file prints the same text.
    plan = rendering.render(spec, Attempt(job_id="0" * 32), target)
    print(describe(spec), file=sys.stderr)
    for warning in spec.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    yaml.dump_all(plan.shown(), sys.stdout, _Dumper, sort_keys=False, allow_unicode=True, width=1000)
    return 0


async def schema(_: Namespace) -> int:
    from airflow_mpi_provider.runner.parsing.schema import job_file_schema

    print(json.dumps(job_file_schema(), indent=2))
    return 0
