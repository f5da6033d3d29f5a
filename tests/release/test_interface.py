"""What f7b5c75 offers to programs. Later releases add to it, and take nothing away."""

import argparse
import inspect
import json
from functools import reduce
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path

import pytest

from airflow_mpi_provider.cli.main import parser
from airflow_mpi_provider.job.spec.stored_digest import is_unchanged
from airflow_mpi_provider.provider_info import get_provider_info
from airflow_mpi_provider.runner.parsing.parse import parse_task
from airflow_mpi_provider.runner.parsing.schema import job_file_schema

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "f7b5c75.json").read_text())
# Rule 2 gives every other task the digest that the release gave it.
CHANGED_BY_RULE_2 = {
    "MPIJobOperator.local_code": "d2557771442b52b9b64b6b3857133a82",
    "MPIJobOperator.priority_over_default_queue": "b0f3ea20fdf594c048083390ab15ad09",
    "PyTorchJobOperator.local_code": "2a346705930fb2524321f945823f02f3",
    "pytorch_function": "411bb2184fc7e4c0433e55a6e47453db",
    "function": "b581e106762050a6d519e9d687ffc599",
    "function_with_files": "8dacd2845cdd7ef7be93423c7c3c0311",
}


def resolve(path):
    module, _, name = path.partition(":")
    return reduce(getattr, name.split("."), import_module(f"airflow_mpi_provider{module}"))


def parameters(function):
    """Those of a class include the ones that it passes on to its bases in this package."""
    ours = [each for each in getattr(function, "__mro__", ()) if "airflow_mpi_provider" in each.__module__]
    functions = [each.__init__ for each in ours if "__init__" in vars(each)] if ours else [function]
    found = [each for f in functions for each in inspect.signature(f).parameters.values()]
    return list(dict.fromkeys(str(each.replace(annotation=each.empty)) for each in found if _named(each)))


def _named(parameter):
    return parameter.name != "self" and parameter.kind is not parameter.VAR_KEYWORD


def positional(function):
    found = inspect.signature(function).parameters.values()
    return [each.name for each in found if _named(each) and each.kind is not each.KEYWORD_ONLY]


def flags():
    (commands,) = (each for each in parser()._actions if isinstance(each, argparse._SubParsersAction))
    return {
        name: {
            flag: list(action.choices or ())
            for action in command._actions
            for flag in action.option_strings or [action.dest]
        }
        for name, command in commands.choices.items()
    }


def routes():
    from airflow_mpi_provider.ui.app import app

    (mounted,) = resolve(".ui.plugin:MPIPlugin").fastapi_apps
    return {
        mounted["url_prefix"] + route.path: [
            each.name for each in getattr(getattr(route, "dependant", None), "query_params", ())
        ]
        for route in app.routes
    }


def spec_of(task_id):
    from tests.release.tasks import DAG_OF_ALL

    task, context = DAG_OF_ALL.get_task(task_id), {"ds": "2026-01-01"}
    task.render_template_fields(context)
    return parse_task(task.kind, task.job_parameters(context), HERE).spec


@pytest.mark.parametrize("path", RELEASED["signatures"])
def test_a_name_keeps_its_parameters_their_defaults_and_their_order(path):
    released, found = RELEASED["signatures"][path], resolve(path)
    assert set(parameters(found)) >= set(released["parameters"])
    assert positional(found)[: len(released["positional"])] == released["positional"]


def test_the_package_exports_the_same_classes():
    for name, module in RELEASED["exports"].items():
        assert resolve(f":{name}") is resolve(f"{module}:{name}")
    assert set(resolve(":__all__")) >= set(RELEASED["exports"])


@pytest.mark.parametrize("name", [name for name in RELEASED["exports"] if name != "TrainingJobHook"])
def test_operators_and_sensors_keep_and_template_their_parameters(name):
    released = RELEASED["signatures"][f"{RELEASED['exports'][name]}:{name}"]["parameters"]
    given = {each.partition("=")[0]: f"given {each}" for each in released}
    task = resolve(f":{name}")(task_id="task", **given)
    assert {parameter: getattr(task, parameter) for parameter in given} == given
    assert set(given) - set(task.template_fields) <= {"deferrable", "delete_on_kill"}
    assert not task.template_ext


@pytest.mark.parametrize(
    "name", ["InvalidJobError", "ClusterError", "JobFailedError", "JobDisruptedError", "JobTimeoutError"]
)
def test_the_exceptions_keep_their_base(name):
    assert resolve(".exceptions:TrainingJobError") in resolve(f".exceptions:{name}").__bases__


def test_the_commands_keep_their_flags_and_choices():
    now = flags()
    for command, released in RELEASED["flags"].items():
        for flag, choices in released.items():
            assert set(now[command][flag]) >= set(choices), f"{command} {flag}"


@pytest.mark.parametrize("part", RELEASED["job_file_keys"])
def test_each_part_of_a_job_file_keeps_its_keys(part):
    """The parts' names are not public, so any part with all of the keys will do."""
    now = [set(each.get("properties", ())) for each in job_file_schema()["$defs"].values()]
    assert any(keys >= set(RELEASED["job_file_keys"][part]) for keys in now)


def test_the_pages_keep_their_addresses():
    now = routes()
    for path, query in RELEASED["routes"].items():
        assert set(now[path]) >= set(query)
    views = {view["url_route"]: view["href"] for view in resolve(".ui.plugin:MPIPlugin").external_views}
    assert views.items() >= RELEASED["views"].items()


def test_the_entry_points_and_settings_stay():
    points = {
        f"{each.group} {each.name}": each.value for each in distribution("airflow-mpi-provider").entry_points
    }
    assert points.items() >= RELEASED["entry_points"].items()
    decorators = {each["name"]: each["class-name"] for each in get_provider_info()["task-decorators"]}
    assert decorators.items() >= RELEASED["task_decorators"].items()
    options = get_provider_info()["config"]["mpi"]["options"]
    assert {name: options[name]["default"] for name in RELEASED["settings"]} == RELEASED["settings"]


@pytest.mark.parametrize("task_id", RELEASED["digests"])
def test_a_task_matches_its_own_released_digest_and_no_other(task_id):
    spec, stored = spec_of(task_id), RELEASED["digests"]
    assert {each for each in stored.values() if is_unchanged(spec, each, rule=1)} == {stored[task_id]}


@pytest.mark.parametrize("task_id", RELEASED["digests"])
def test_an_unchanged_task_keeps_its_digest(task_id):
    assert spec_of(task_id).digest() == (RELEASED["digests"] | CHANGED_BY_RULE_2)[task_id]
