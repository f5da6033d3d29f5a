"""The templating rows, as the ranks of a real job see them."""

import json

import pytest
from airflow.sdk import task
from kubernetes.client import V1EnvVar, V1Toleration

from airflow_mpi_provider import MPIJobOperator
from tests.support.jobs import IMAGE

ECHO = """
import json, os, sys
from mpi4py import MPI
seen = MPI.COMM_WORLD.gather([sys.argv[1:], {k: v for k, v in os.environ.items() if k.startswith("T_")}])
if seen:
    print("::result::" + json.dumps(seen))
"""
SYNTAX = "a  b $HOME $(T_UPSTREAM) $$(x) `id` 'q' \"d\" \\n ; & | * #\nsecond line é"


def test_params_upstream_values_file_names_syntax_and_a_natively_rendered_none(dag_test, kube):
    arguments = ["train.sh", "--config=a.yaml", "x.json", "test_templating.py", SYNTAX]

    def tasks():
        @task
        def upstream():
            return "from upstream"

        MPIJobOperator(
            task_id="train",
            image=IMAGE,
            command=["python", "-c", ECHO],
            args=[*arguments, "{{ params.n }}"],
            env_vars={"T_UPSTREAM": upstream(), "T_SYNTAX": SYNTAX},
            workers="{{ params.n }}",
            clean_pod_policy="{{ params.policy }}",
            backend="native",
        )

    tested = dag_test(tasks, params={"n": 2, "policy": "None"}, render_template_as_native_obj=True)

    assert tested.states == {"upstream": "success", "train": "success"}
    seen = [[*arguments, "2"], {"T_UPSTREAM": "from upstream", "T_SYNTAX": SYNTAX}]
    assert tested.xcom("train", "result") == [seen, seen]
    assert len(kube.pods()) == 3, "The policy is None, so every pod stays."


@pytest.mark.parametrize("deferrable", [pytest.param(False, marks=pytest.mark.matrix), True])
def test_mapped_tasks_get_one_job_each_with_templates_inside_v1_objects_rendered(dag_test, kube, deferrable):
    def tasks():
        MPIJobOperator.partial(
            task_id="train",
            image=IMAGE,
            command=["python", "-c", ECHO],
            env_vars=[V1EnvVar(name="T_INDEX", value="{{ ti.map_index }} of {{ task.task_id }}")],
            pod={"tolerations": [V1Toleration(key="{{ params.taint }}", operator="Exists")]},
            workers="{{ params.n }}",
            clean_pod_policy="Running",
            backend="native",
            deferrable=deferrable,
        ).expand(args=[["0.1"], ["0.2"]])

    tested = dag_test(tasks, params={"n": 1, "taint": "spot"})

    assert tested.states == {"train[0]": "success", "train[1]": "success"}
    assert tested.xcom("train[0]", "result") == [[["0.1"], {"T_INDEX": "0 of train"}]]
    assert tested.xcom("train[1]", "result") == [[["0.2"], {"T_INDEX": "1 of train"}]]
    jobs = kube.list("jobs", "airflow-mpi/kind")
    records = [json.loads(job["metadata"]["annotations"]["airflow-mpi/record"]) for job in jobs]
    assert sorted(record["task"]["map_index"] for record in records) == [0, 1]
    assert len({record["job_id"] for record in records}) == 2
    for job in jobs:
        assert {"key": "spot", "operator": "Exists"} in job["spec"]["template"]["spec"]["tolerations"]
