"""What users' programs are written against. Names may be added here, and never taken away."""

import inspect

import pytest

import airflow_mpi_provider
from airflow_mpi_provider import exceptions
from airflow_mpi_provider.cli.main import parser

ALL_KINDS = """
    image command args shell setup working_dir env_vars resources_per_worker mounts files code pod name
    namespace labels annotations clean_pod_policy time_limits max_restarts backoff_limit scheduling
    tensorboard network_policy job_defaults backend kubernetes_conn_id deferrable wait get_logs delete_on_kill
"""
MPI = "workers slots_per_worker mpi_implementation mpirun_args ssh launcher worker"
CHAINER = "master worker_sets mpirun_args ssh"
MXNET = "workers servers scheduler server worker"
SENSOR = "job kubernetes_conn_id clean_pod_policy get_logs delete_on_kill deferrable"


@pytest.mark.parametrize(
    ("name", "parameters"),
    {
        "MPIJobOperator": f"{ALL_KINDS} {MPI}",
        "ChainerJobOperator": f"{ALL_KINDS} {CHAINER}",
        "MXNetJobOperator": f"{ALL_KINDS} {MXNET}",
        "TrainingJobOperator": f"manifest {ALL_KINDS} {MPI} {CHAINER} {MXNET}",
        "TrainingJobSensor": SENSOR,
        "MPIJobSensor": SENSOR,
        "ChainerJobSensor": SENSOR,
        "MXNetJobSensor": SENSOR,
    }.items(),
    ids=lambda value: value.split()[0],
)
def test_operators_and_sensors_keep_their_parameters(name, parameters):
    given = {parameter: f"given {parameter}" for parameter in parameters.split()}
    task = getattr(airflow_mpi_provider, name)(task_id="task", **given)
    assert {parameter: getattr(task, parameter) for parameter in given} == given
    assert set(given) - set(task.template_fields) <= {"deferrable", "delete_on_kill"}
    assert not task.template_ext


@pytest.mark.parametrize(
    ("method", "parameters"),
    {
        "__init__": "kubernetes_conn_id",
        "submit": "job params",
        "status": "job",
        "wait": "job timeout get_logs",
        "logs": "job",
        "list": "namespace",
        "delete": "job",
    }.items(),
)
def test_the_hook_keeps_its_methods(method, parameters):
    _, *found = inspect.signature(getattr(airflow_mpi_provider.TrainingJobHook, method)).parameters
    assert found[: len(parameters.split())] == parameters.split()


@pytest.mark.parametrize(
    "name", ["InvalidJobError", "ClusterError", "JobFailedError", "JobDisruptedError", "JobTimeoutError"]
)
def test_the_exceptions_keep_their_base(name):
    assert exceptions.TrainingJobError in getattr(exceptions, name).__bases__


@pytest.mark.parametrize(
    "line",
    [
        "render f --backend native --api-version v1 --namespace n",
        "run f --backend local --json --conn-id c -n n",
        "ls --json --all-namespaces",
        "logs j --follow",
        "why j --json",
        "delete j k --dry-run",
        "gc --dry-run --older-than 2h -A",
        "doctor --image i --backend kubeflow",
        "schema",
    ],
)
def test_the_commands_keep_their_flags(line):
    assert parser().parse_args(line.split()).handler.endswith(f":{line.split()[0]}")
