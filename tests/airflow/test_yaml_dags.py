"""Tasks that are declared in a YAML DAG, under a real Airflow."""

import json
import re
import secrets

import pytest

from sandbox.layout import CHECKOUT
from tests.support.airflow import needs_3_4, query
from tests.support.jobs import IMAGE

pytestmark = [
    pytest.mark.timeout(900),
    pytest.mark.matrix,
    needs_3_4,
    pytest.mark.parametrize("stage", ["native"], indirect=True),
]

_DAG = """\
$schema: https://airflow.apache.org/schemas/dag/2026-10-30.json
dag_id: {dag_id}
templates:
  on_cluster: {{with: {{kubernetes_conn_id: {dag_id}}}}}
tasks:
  - id: train
    extends: [on_cluster]
    uses: airflow_mpi_provider.MPIJobOperator
    execution_timeout: 10m
    with:
      image: {image}
      backend: native
      workers: 2
      deferrable: true
      code: {{path: {dag_id}}}
      command: [python, report.py, "{{{{ stays }}}}"]
      env_vars:
        - {{name: RUN, value: {{$t: "{{{{ run_id }}}}"}}}}
        - {{name: LITERAL, value: "{{{{ stays }}}}"}}
        - {{name: WORD, value: {{$t: "{{{{ conn['{dag_id}-db'].password }}}}"}}}}
  - id: submit
    extends: [on_cluster]
    needs: [train]
    uses: airflow_mpi_provider.operators.pytorch.PyTorchJobOperator
    with:
      image: {image}
      backend: native
      wait: false
      clean_pod_policy: None
      files: {{/report.py: {{text: {{$f: {dag_id}/report.py}}}}}}
      command: [python, /report.py, {{$t: "{{{{ ti.xcom_pull('train').state }}}}"}}]
  - id: follow
    extends: [on_cluster]
    uses: airflow_mpi_provider.PyTorchJobSensor
    with: {{job: {{$x: submit}}, poke_interval: 2}}
"""
_PROGRAM = """\
import json, os, sys
print("the word is", os.getenv("WORD"))
print("::metric::" + json.dumps({"loss": 1}))
print("::result::" + json.dumps([sys.argv[1], os.getenv("RUN"), os.getenv("LITERAL")]))
"""


def test_only_marked_values_are_templates_and_paths_start_at_the_dag_file(stage):
    password = secrets.token_hex(8)
    connection = {"connection_id": f"{stage.name}-db", "conn_type": "http", "password": password}
    stage.airflow.api.request("POST", "connections", connection)
    stage.connect()
    (stage.airflow.dags / stage.name).mkdir()
    (stage.airflow.dags / stage.name / "report.py").write_text(_PROGRAM)
    stage.deploy(_DAG, ".yaml", image=IMAGE)

    run = stage.trigger(stage.name)

    assert run.wait() == "success", run.task("submit").log() + run.task("follow").log()
    train = run.task("train")
    assert train.xcom("result") == ["{{ stays }}", run.run_id, "{{ stays }}"]
    assert "Pausing task as DEFERRED" in train.log()
    assert "the word is ***" in train.log()
    stored = json.dumps([train.records(), train.info(), stage.kube.list("jobs")])
    assert password not in stored + str(query(stage.airflow, "SELECT value FROM xcom_v2"))
    assert run.task("follow").xcom("result") == ["Succeeded", None, None]


def test_the_example_of_the_manual_runs(stage):
    (example,) = re.findall(r"```yaml\n(.*?)```", (CHECKOUT / "docs/airflow-3.4.md").read_text(), re.DOTALL)
    own = {"dag_id: train": f"dag_id: {stage.name}", "trainer:1": IMAGE, "kubernetes_default": stage.name}
    for theirs, ours in own.items():
        example = example.replace(theirs, ours)
    stage.connect()
    stage.deploy("{example}", ".yaml", example=example)

    run = stage.trigger(stage.name)

    assert run.wait() == "success"
    assert run.run_id in run.task("train").log().partition("[rank 1]")[2]
