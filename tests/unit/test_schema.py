"""The JSON Schema and the pages on parameters say what the code does."""

import json
import re
from inspect import signature

import pytest
import yaml
from jsonschema import Draft202012Validator

import airflow_mpi_provider
from airflow_mpi_provider.frameworks import chainer, mpi, mxnet, pytorch
from airflow_mpi_provider.job.spec import checkpoints, code, files, job, pod_options, quantities
from airflow_mpi_provider.job.spec.job import TaskOptions
from airflow_mpi_provider.job.spec.spelling import typed
from airflow_mpi_provider.job.spec.summary import describe
from airflow_mpi_provider.job.stored.tracking import Attempt
from airflow_mpi_provider.kubernetes.renderer import Target, render
from airflow_mpi_provider.runner.parsing.job_file import load_job_file
from airflow_mpi_provider.runner.parsing.parse import parse_task
from airflow_mpi_provider.runner.parsing.schema import job_file_schema
from sandbox.layout import CHECKOUT

DOCS = CHECKOUT / "docs"
# Heading → the model that it describes, and the one whose keys stand under another heading.
SECTIONS = {
    "All kinds": (job.JobSpec, None),
    "Attending the job": (TaskOptions, None),
    "MPI": (mpi.MPISpec, job.JobSpec),
    "PyTorch": (pytorch.PyTorchSpec, job.JobSpec),
    "Chainer": (chainer.ChainerSpec, job.JobSpec),
    "MXNet": (mxnet.MXNetSpec, job.JobSpec),
    "Pod": (pod_options.PodOptions, None),
    "A role": (pod_options.Role, pod_options.PodOptions),
    "A role with a command": (pod_options.ProgramRole, pod_options.Role),
    "A worker set": (chainer.WorkerSet, pod_options.Role),
    "Resources": (quantities.Resources, None),
    "A variable": (pod_options.Variable, None),
    "A mount": (pod_options.Mount, None),
    "A file": (files.File, None),
    "Checkpoints": (checkpoints.Checkpoints, None),
    "Code": (code.Code, None),
    "Time limits": (job.TimeLimits, None),
    "Scheduling": (job.Scheduling, None),
    "TensorBoard": (job.TensorBoard, None),
    "SSH": (job.Ssh, None),
}


@pytest.fixture(scope="module")
def validator():
    return Draft202012Validator(job_file_schema())


def rows(text):
    """The cells of every table's body."""
    lines = re.sub(r"(?m)^\|.*\n\|-.*\n", "", text).splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|")]


def documented(heading):
    """Key → default."""
    section = (DOCS / "parameters.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return {key: default.strip("`") for keys, default, _ in rows(section) for key in re.findall(r"\w+", keys)}


def test_the_committed_schema_is_current():
    schema = job_file_schema()
    Draft202012Validator.check_schema(schema)
    committed = json.loads((DOCS / "job.schema.json").read_text())
    assert committed == schema, "Run: airflow-mpi schema > docs/job.schema.json"


@pytest.mark.parametrize("path", sorted(CHECKOUT.glob("dags/*/*.yaml")), ids=lambda path: path.stem)
def test_the_examples_pass_the_schema(validator, path):
    for document in yaml.safe_load_all(path.read_text()):
        validator.validate(json.loads(json.dumps(document)))


@pytest.mark.parametrize(
    "mistake",
    [
        {"kind": "tensorflow"},
        {"wokers": 2},
        {"workers": 0},
        {"servers": 2},
        {"pod": {"nodeSelector": {}}},
        {"resources_per_worker": {"gpus": 1}},
        {"mounts": {"/data": {"claim": "a"}}},
    ],
)
def test_the_schema_finds_mistakes(validator, mistake):
    assert validator.is_valid({"kind": "mpi", "x-anchors": [], "wait": False})
    assert not validator.is_valid({"kind": "mpi"} | mistake)


@pytest.mark.parametrize("heading", SECTIONS)
def test_the_reference_has_every_key_with_its_default(heading):
    model, elsewhere = SECTIONS[heading]
    unlisted = {"kind", "manifest", "value", *(elsewhere.model_fields if elsewhere else ())}
    expected = {
        name: str(field.default) if isinstance(field.default, str | int) else ""
        for name, field in model.model_fields.items()
        if name not in unlisted
    }
    assert documented(heading) == expected | ({"job_defaults": ""} if model is job.JobSpec else {})


@pytest.mark.parametrize("heading", ["MPI", "PyTorch", "Chainer", "MXNet"])
def test_each_operator_takes_what_the_reference_lists(heading):
    operator = getattr(airflow_mpi_provider, f"{heading}JobOperator")
    ours = [each for each in operator.__mro__ if each.__module__.startswith("airflow_mpi_provider")]
    taken = {name for each in ours for name in signature(each.__init__).parameters} - {"self", "kwargs"}
    assert taken == {key for each in ("All kinds", "Attending the job", heading) for key in documented(each)}


@pytest.mark.parametrize("page", ["parameters.md", "migration.md"])
def test_the_job_files_in_the_docs_render(validator, tmp_path, page):
    blocks = re.findall(r"(?s)```yaml\n(.*?)```", (DOCS / page).read_text())
    assert blocks
    for block in blocks:
        (tmp_path / "job.yaml").write_text(block)
        params = load_job_file(tmp_path / "job.yaml")
        validator.validate(typed(params))
        spec = parse_task(None, params, tmp_path).spec
        assert render(spec, Attempt(job_id="0" * 32), Target("native", "default")).root
        assert not block.startswith("# Shape") or block.startswith(f"# {describe(spec)}\n")


def test_the_migration_page_names_only_parameters_that_exist():
    models = {"pod": pod_options.PodOptions, "code": code.Code, "tensorboard": job.TensorBoard}
    models |= {"scheduling": job.Scheduling} | dict.fromkeys(
        ("launcher", "worker", "server"), mxnet.IndexedRole
    )
    for _, ours, _ in rows((DOCS / "migration.md").read_text()):
        for name, key in re.findall(r"`(\w+)\.?(\w*)`", ours):
            assert name in mpi.MPISpec.model_fields | mxnet.MXNetSpec.model_fields
            assert not key or key in models[name].model_fields


def test_the_page_on_manifests_quotes_the_example():
    [block] = re.findall(r"(?s)```python\n(.*?)```", (DOCS / "manifests.md").read_text())
    assert block in (CHECKOUT / "dags/existing_manifest.py").read_text()
