"""Checks a task and renders its jobs: for `check_dag`, and for an operator's ``dry_run()``."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from airflow_mpi_provider._airflow.compat import definitions, xcom
from airflow_mpi_provider._airflow.compat.definitions import DAG, Expansion, Task
from airflow_mpi_provider._airflow.compat.masking import is_secret
from airflow_mpi_provider._airflow.tasks.dry_run import context as contexts
from airflow_mpi_provider._airflow.tasks.dry_run.environment import Environments
from airflow_mpi_provider._airflow.tasks.dry_run.params import ParamResolver, RunParams
from airflow_mpi_provider._airflow.tasks.dry_run.report import CheckedJob, Unknown, refuse_mistakes
from airflow_mpi_provider._airflow.tasks.dry_run.run_time_value import PLACEHOLDER
from airflow_mpi_provider._airflow.tasks.dry_run.templates import Templates, output_of
from airflow_mpi_provider._airflow.tasks.dry_run.validation import Validator, mistakes_in
from airflow_mpi_provider.exceptions import InvalidJobError, TrainingJobError
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.spec.summary import describe
from airflow_mpi_provider.job.stored.tracking import Attempt, TaskKey
from airflow_mpi_provider.kubernetes.controllers import candidates
from airflow_mpi_provider.kubernetes.render.plan import Manifest, Plan
from airflow_mpi_provider.kubernetes.renderer import choose_target, render

_JOB_ID = "0" * 32
_NO_MANIFESTS = Unknown("manifests", "they depend on the values above, so none are rendered")


class DryRun:
    """A run of a DAG that does not happen."""

    def __init__(
        self, dag: DAG | None, params: Mapping[str, Any] | None, logical_date: datetime | None
    ) -> None:
        self._date = contexts.run_date(dag, logical_date)
        self._validator = Validator(Path(dag.fileloc).parent if dag else Path())
        self._environments = Environments()
        self._is_secret = cache(is_secret)
        self._resolver = ParamResolver(params or {})
        self._declared = definitions.declared_params(dag) if dag else {}
        self._dag_params = self._resolver.resolve(self._declared)

    @property
    def param_mistakes(self) -> list[str]:
        """What the schemas of the DAG's own params refuse."""
        return [f"{name}: {reason}" for name, reason in self._dag_params.refused.items()]

    def check(self, task: Task) -> list[CheckedJob]:
        return [self._check_instance(task, expansion) for expansion in definitions.expansions(task)]

    def _check_instance(self, task: Task, expansion: Expansion) -> CheckedJob:
        added = _what_a_run_adds(task, expansion)
        try:
            operator = definitions.instance(task, expansion)
        except TrainingJobError:
            raise
        except Exception as error:
            if expansion.needs_upstream and _users_classes(task):
                unknown = Unknown("all parameters", "the operator's constructor needs an upstream output")
                return CheckedJob(expansion.index, unknown=[unknown])
            reason = " ".join(str(error).split())
            return CheckedJob(expansion.index, [f"the operator refuses its arguments: {reason}"])
        job = self._check_operator(operator, expansion, may_have_more=bool(added))
        unknown_parts = [*job.unknown, *added]
        if not job.mistakes and not job.summary:
            unknown_parts.append(_NO_MANIFESTS)
        return replace(job, unknown=list(dict.fromkeys(unknown_parts)))

    def _check_operator(self, operator: Any, expansion: Expansion, *, may_have_more: bool) -> CheckedJob:
        """:param operator: a copy, whose fields are rendered in place."""
        uses = self._environments.uses
        params = self._resolver.resolve(self._declared | definitions.declared_params(operator))
        has_upstream_params = bool(definitions.upstream_ids(expansion.arguments.get("params")))
        values = contexts.template_params(params, uses, may_have_more=may_have_more or has_upstream_params)
        context = contexts.template_context(operator, expansion.index, self._date, values, uses)
        templates = Templates(operator, expansion, context, self._environments)
        for name in operator.template_fields:
            setattr(operator, name, operator.rendered_field(name, templates.field(name)))
        mistakes = [*self._own_param_mistakes(params), *templates.mistakes]
        try:
            parameters = operator.job_parameters(contexts.function_context(context))
        except InvalidJobError as error:
            # A function cannot be sent to the ranks. The other parameters may have mistakes too.
            mistakes += mistakes_in(error)
            parameters = operator.given_parameters() | {"command": PLACEHOLDER}
        validated = self._validator.validate(operator.kind, parameters, may_have_more=may_have_more)
        mistakes += validated.mistakes
        if operator.must_wait and validated.task and not validated.task.options.wait:
            mistakes.append("wait: the task returns the function's value, so it cannot have wait=False")
        job = CheckedJob(expansion.index, mistakes, templates.unknown)
        if mistakes or validated.task is None:
            return job
        key = TaskKey(
            dag_id=operator.dag_id,
            task_id=operator.task_id,
            run_id=contexts.run_id(self._date),
            map_index=expansion.index or 0,
        )
        attempt = Attempt(job_id=_JOB_ID, task=key, is_secret=self._is_secret)
        own, *others = [
            _rendered(job, each.spec, attempt, is_guess=validated.has_guessed_layout)
            for each in validated.task.alternatives
        ]
        of_others = [
            f"alternatives[{n}]: {text}" for n, other in enumerate(others) for text in other.mistakes
        ]
        return replace(own, mistakes=[*own.mistakes, *of_others])

    def _own_param_mistakes(self, params: RunParams) -> list[str]:
        of_dag = self._dag_params.refused
        return [f"params.{name}: {why}" for name, why in params.refused.items() if of_dag.get(name) != why]


def _users_classes(task: Task) -> list[type]:
    """The task's class and its bases, without ours, Airflow's and Python's."""
    known = ("airflow", "airflow_mpi_provider", "builtins", "abc", "typing")
    classes = definitions.operator_class(task).__mro__
    return [each for each in classes if each.__module__.partition(".")[0] not in known]


def _what_a_run_adds(task: Task, expansion: Expansion) -> list[Unknown]:
    """Where a run may get parameters that the task does not have yet."""
    sources = []
    takes_job_parameters = task.is_mapped and not hasattr(task, "python_callable")
    if takes_job_parameters and expansion.rest is not None:
        sources.append(output_of(definitions.upstream_ids(expansion.rest)))
    for each in _users_classes(task):
        sources += [f"{each.__name__}.{name}()" for name in ("pre_execute", "execute") if name in vars(each)]
    return [Unknown("further parameters", source) for source in sources]


def _rendered(job: CheckedJob, spec: JobSpec, attempt: Attempt, *, is_guess: bool) -> CheckedJob:
    try:
        plan = None if spec.is_local else _plan(spec, attempt)
    except InvalidJobError as error:
        is_certain = not is_guess and PLACEHOLDER not in str(error)
        return replace(job, mistakes=mistakes_in(error)) if is_certain else job
    except (AttributeError, TypeError):
        # Parts of a pod's spec are not validated, so a stand-in there can be text where a mapping belongs.
        if not job.unknown:
            raise
        return job
    return replace(job, summary=describe(spec), warnings=spec.warnings, plan=plan)


def _plan(spec: JobSpec, attempt: Attempt) -> Plan:
    """The objects are native unless the task asks for Kubeflow or has a manifest."""
    controller = None
    if spec.backend == "kubeflow" or spec.manifest:
        controller = next(iter(candidates(spec)), None)
    target, _ = choose_target(spec, spec.namespace or "default", controller)
    return render(spec, attempt, target)


def dry_run(task: Task, params: Mapping[str, Any] | None, logical_date: datetime | None) -> list[Manifest]:
    """Check one task, and print and return the manifests of its jobs."""
    run = DryRun(task.get_dag(), params, logical_date)
    jobs = run.check(task)
    refuse_mistakes(f"The task {task.task_id}", run.param_mistakes, {task.task_id: jobs})
    print("---\n".join(map(_as_yaml, jobs)))
    return [manifest for job in jobs for manifest in job.manifests]


def _as_yaml(job: CheckedJob) -> str:
    notes = []
    if job.map_index not in (-1, None):
        notes.append(f"Map index {job.map_index}.")
    if job.summary:
        notes += [job.summary, *job.warnings]
    notes += [f"Not checked, since only a run knows it: {each}" for each in job.unknown]
    if job.summary and not job.plan:
        notes.append("A local job has no manifests.")
    comments = "".join(f"# {line}\n" for line in notes)
    return comments + (xcom.manifest_text(job.plan) if job.plan else "")
