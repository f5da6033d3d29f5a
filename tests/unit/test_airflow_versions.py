"""Only `_airflow` knows Airflow's versions and private names, and a later Airflow may lack those."""

import ast
import json
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import airflow_mpi_provider

PACKAGE = Path(airflow_mpi_provider.__file__).parent
PUBLIC = {
    "airflow.sdk": {"Asset", "BaseOperator", "BaseSensorOperator", "Context", "PokeReturnValue"},
    "airflow.sdk.bases.decorator": {"DecoratedOperator", "TaskDecorator", "task_decorator_factory"},
    "airflow.sdk.types": {"Logger"},
    "airflow.triggers.base": {"TriggerEvent"},
}
"""What all supported versions have in the same place."""


def test_no_other_module_uses_a_private_or_moved_name_of_airflow():
    found = []
    for path in set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("_airflow/compat/*.py")):
        source = path.read_text()
        found += [
            (path.name, name) for name in re.findall(r"_do_render\w+|task_state_store|ti\._\w+", source)
        ]
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    module = getattr(node, "module", alias.name) or ""
                    private = module.split(".")[0] == "airflow" and alias.name not in PUBLIC.get(module, ())
                    if private or (module, alias.name) == ("airflow_mpi_provider._airflow.compat", "VERSION"):
                        found.append((path.name, f"{module} {alias.name}"))
    assert found == []


LATER_AIRFLOW = """
import asyncio, json, sys
from airflow.sdk import DAG, BaseOperator, BaseSensorOperator, task
from airflow.sdk.execution_time import context, task_runner

for base in BaseOperator.__mro__:
    if "_do_render_template_fields" in vars(base):
        del base._do_render_template_fields
del context.context_to_airflow_vars, task_runner.RuntimeTaskInstance.get_task_states
for name in ("sdk._shared.secrets_masker", "sdk.execution_time.secrets_masker"):
    vars(sys.modules.get(f"airflow.{name}", json)).pop("redact", None)
    vars(sys.modules.get(f"airflow.{name}", json)).pop("__getattr__", None)
sys.modules["airflow.api_fastapi.app"] = None

from airflow_mpi_provider import MPIJobOperator, MPIJobSensor, TrainingJobHook
from airflow_mpi_provider.decorators.mpi import mpi_task
from airflow_mpi_provider.ui.plugin import MPIPlugin

with DAG("later") as dag:
    train = MPIJobOperator(task_id="train", env_vars=[{"name": "TOKEN", "value": "x"}])
    MPIJobSensor(task_id="sense", job=train.output)
    mpi_task(lambda: 1, task_id="function")()

from airflow_mpi_provider._airflow.compat import masking, rendering, task_state
from airflow_mpi_provider.exceptions import TrainingJobError

messages = []
for feature in (
    lambda: masking.redact("text"),
    lambda: rendering.context_variables({}),
    lambda: task_state.task_state(None),
    lambda: train.render_template(train.env_vars, {}),
):
    try:
        feature()
    except TrainingJobError as error:
        messages.append(str(error))

async def send(message):
    if "body" in message:
        messages.append(message["body"].decode())

asyncio.run(MPIPlugin.fastapi_apps[0]["app"]({"type": "http"}, None, send))
print(json.dumps([sorted(dag.task_ids), messages]))
"""


def test_without_private_names_a_dag_imports_and_each_feature_names_both_versions(tmp_path):
    (program := tmp_path / "later.py").write_text(LATER_AIRFLOW)

    output = subprocess.check_output([sys.executable, program], text=True)

    tasks, messages = json.loads(output.splitlines()[-1])
    assert tasks == ["function", "sense", "train"]
    assert len(messages) == 5
    for message in messages:
        assert f"Airflow {version('apache-airflow')} " in message
        assert f"airflow-mpi-provider {airflow_mpi_provider.__version__} " in message
