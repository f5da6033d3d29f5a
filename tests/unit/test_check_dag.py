"""`check_dag` and ``dry_run()``: what they find, what they cannot know, and what they leave alone."""

import copy
import json
import pickle
import subprocess
import sys
from datetime import UTC, datetime

import pytest
import yaml
from airflow.sdk import DAG, Param, dag, task, task_group
from kubernetes.client import V1EnvVar

from airflow_mpi_provider import MPIJobOperator, MPIJobSensor, PyTorchJobOperator, TrainingJobOperator
from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.testing import PLACEHOLDER, Unknown, check_dag
from sandbox.layout import CHECKOUT
from tests.support.airflow import needs_3_4

JOB = {"image": "torch", "command": "python train.py"}
PULL = "ti.xcom_pull(task_ids='prepare')"
MANIFEST = """
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata: {name: train}
spec:
  pytorchReplicaSpecs:
    Worker:
      replicas: REPLICAS
      template:
        spec:
          containers:
            - {name: pytorch, image: "IMAGE", command: [python, train.py]}
"""


@task
def prepare():
    return 1


def one_task(parameters, operator=PyTorchJobOperator, **dag_options):
    """A DAG with the task ``train``. Its parameters may be a function of an upstream task's output."""
    with DAG("checked", **dag_options) as made:
        output = prepare()
        own = parameters(output) if callable(parameters) else parameters
        operator(task_id="train", **(own if operator is TrainingJobOperator else JOB | own))
    return made


def refusal(made, **options):
    with pytest.raises(InvalidJobError) as raised:
        check_dag(made, **options)
    return raised.value


def paths(error, task_id="train"):
    return sorted(line.partition(": ")[0] for line in error.mistakes[task_id])


def pod(manifests):
    return manifests[0]["spec"]["template"]["spec"]


def variable(manifests, name="VALUE"):
    (found,) = [each for each in pod(manifests)["containers"][0]["env"] if each["name"] == name]
    return found.get("value", found.get("valueFrom"))


def test_every_training_task_has_its_manifests_and_other_tasks_have_none(capsys):
    with DAG("kinds", default_args={"job_defaults": {"image": "shared", "namespace": "ml"}}) as made:
        prepare()
        operator = MPIJobOperator(task_id="operator", command="true", workers=2)
        MPIJobSensor(task_id="sensor", job=operator.output)
        TrainingJobOperator(task_id="manifest", manifest=MANIFEST.replace("REPLICAS", "2"))
        PyTorchJobOperator(task_id="local", command="true", backend="local")

        @task.pytorch(workers=2)
        def function(rate, ds, params):
            return rate, ds, params

        function(0.1)

    checked = check_dag(made)

    assert list(checked) == ["operator", "manifest", "local", "function"]
    assert [checked[name][0]["kind"] for name in ("operator", "manifest")] == ["Job", "PyTorchJob"]
    assert checked["local"] == []
    assert checked["function"][0]["metadata"]["namespace"] == "ml"
    assert pod(checked["function"])["containers"][0]["image"] == "shared"
    assert (checked.unknown, capsys.readouterr().out) == ({}, "")


def test_secrets_are_hidden_and_no_connection_or_variable_is_read(monkeypatch, capsys):
    monkeypatch.setenv("AIRFLOW_VAR_TOKEN", "from-airflow")
    monkeypatch.setenv("AIRFLOW_CONN_DB", json.dumps({"conn_type": "http", "host": "from-airflow"}))
    variables = {
        "A": "{{ var.value.token }} {{ conn.db.host }}",
        "B": {"variable": "token"},
        "C": {"connection": "absent", "field": "password"},
        "API_KEY": "written-in-the-dag",
    }

    checked = check_dag(one_task({"env_vars": variables, "files": {"/a": {"text": "written-in-the-dag"}}}))

    assert variable(checked["train"], "A") == f"{PLACEHOLDER} {PLACEHOLDER}"
    assert checked.unknown == {"train": [Unknown("env_vars.A", "var.value.token, conn.db.host")]}
    shown = json.dumps(checked) + capsys.readouterr().out
    assert "from-airflow" not in shown and "written-in-the-dag" not in shown
    secrets = [each for each in checked["train"] if each["kind"] == "Secret"]
    assert {value for each in secrets for value in each["data"].values()} == {"aGlkZGVu"}


def test_one_error_lists_the_mistakes_of_all_tasks_and_what_was_not_known():
    with DAG("wrong", params={"epochs": Param(1, type="integer")}) as made:
        good = PyTorchJobOperator(task_id="good", **JOB, workers="{{ params.epochs }}")
        PyTorchJobOperator(task_id="values", **JOB, workers=0, mounts={"/model": good.output["checkpoints"]})
        PyTorchJobOperator(task_id="templates", image="{{ imgae }}", command="{{ ds", max_restarts=-1)
        MPIJobOperator.partial(task_id="sweep", **JOB).expand(workers=[1, 0, 2, 0])

    error = refusal(made, params={"epochs": "many"})

    assert str(error).splitlines() == [
        "The DAG wrong has 6 mistakes:",
        "  params",
        "    epochs: 'many' is not of type 'integer'",
        "  values",
        "    workers: must be greater than or equal to 1",
        "  templates",
        "    image: its template cannot be rendered: 'imgae' is undefined",
        "    command: its template is not valid, in line 1: unexpected end of template, "
        "expected 'end of print statement'.",
        "    max_restarts: must be greater than or equal to 0",
        "  sweep[1, 3]",
        "    workers: must be greater than or equal to 1",
        "Not checked, since only a run knows it:",
        "  good",
        "    workers: params.epochs",
        "  values",
        "    mounts./model: the output of good",
    ]
    assert list(error.mistakes) == ["params", "values", "templates", "sweep"]
    assert error.unknown["values"] == [Unknown("mounts./model", "the output of good")]
    assert pickle.loads(pickle.dumps(error)).mistakes == error.mistakes


@pytest.mark.parametrize("native", [False, True], ids=["text", "native"])
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ params.rate }} {{ params.epochs }} {{ params.extra }}", "0.1 5 given"),
        ("{{ ds }} {{ ds_nodash }} {{ ts_nodash }}", "2027-03-04 20270304 20270304T000000"),
        ("on {{ logical_date.add(days=1) | ds }}", "on 2027-03-05"),
        ("on {{ macros.ds_add(ds, -1) }}", "on 2027-03-03"),
        ("{{ run_id }}", "manual__2027-03-04T00:00:00+00:00"),
        ("{{ dag.dag_id }} {{ task.task_id }} {{ ti.task_id }} {{ ti.map_index }}", "checked train train -1"),
        ("in {{ (dag_run.logical_date or dag_run.run_after).year }}", "in 2027"),
        ("{{ twice(params.epochs) | shout }}", "10!"),
        ("{% for each in range(2) %}{{ twice(each) }};{% endfor %}", "0;2;"),
        ("{{ params.rate | default(var.value.rate) }}", "0.1"),
        ("{% raw %}is {{ kept }}{% endraw %}", "is {{ kept }}"),
    ],
)
def test_templates_are_rendered_as_in_a_run(template, expected, native):
    made = one_task(
        {"env_vars": [V1EnvVar(name="VALUE", value=template)]},
        params={"rate": 0.1, "epochs": Param(1, type="integer")},
        start_date=datetime(2027, 3, 4, tzinfo=UTC),
        user_defined_macros={"twice": lambda number: 2 * number},
        user_defined_filters={"shout": lambda text: f"{text}!"},
        render_template_as_native_obj=native,
    )

    checked = check_dag(made, params={"epochs": 5, "extra": "given"})

    assert (variable(checked["train"]), checked.unknown) == (expected, {})


def test_the_logical_date_can_be_chosen():
    checked = check_dag(one_task({"env_vars": {"VALUE": "{{ ds }}"}}), logical_date=datetime(2030, 1, 2))

    assert variable(checked["train"]) == "2030-01-02"


def test_the_arguments_of_a_dag_function_and_a_tasks_own_params_are_params():
    @dag
    def pipeline(rate=0.1, epochs=3):
        variables = {"RATE": rate, "EPOCHS": epochs, "OWN": "{{ params.own }}"}
        PyTorchJobOperator(task_id="train", **JOB, env_vars=variables, params={"own": Param(1, maximum=9)})

    manifests = check_dag(pipeline(), params={"epochs": 7})["train"]

    assert [variable(manifests, name) for name in ("RATE", "EPOCHS", "OWN")] == ["0.1", "7", "1"]
    assert paths(refusal(pipeline(), params={"own": 10})) == ["params.own"]
    with pytest.raises(TypeError, match="give what it returns"):
        check_dag(pipeline)


def test_a_param_without_a_default_is_unknown_until_it_is_given():
    made = one_task({"workers": "{{ params.size }}"}, params={"size": Param(type="integer")})

    assert check_dag(made).unknown == {"train": [Unknown("workers", "params.size")]}
    assert paths(refusal(made, params={"size": 0})) == ["workers"]


@pytest.mark.parametrize("native", [False, True], ids=["text", "native"])
@pytest.mark.parametrize(
    "template",
    [
        f"{{{{ {PULL} }}}}",
        f"{{{{ {PULL}['size'] | int * 2 + 1 }}}}",
        f"{{{{ {PULL} | length }}}}",
        f"{{{{ [{PULL}, 1] | max }}}}",
        f"{{{{ 4 if {PULL}.rows > 1000 else 0 }}}}",
        f"{{{{ {{'small': 1, 'large': 8}}[{PULL}] }}}}",
        f"{{{{ ('1,' ~ {PULL}).split(',')[5] }}}}",
        f"{{{{ '%d' % {PULL} }}}}",
        f"{{{{ '{{:.0f}}'.format({PULL}) }}}}",
        f"{{% for name, size in {PULL}.items() %}}{{{{ size }}}}{{% endfor %}}",
        f"{{% set size = {PULL} %}}{{% if size is none %}}0{{% else %}}{{{{ size }}}}{{% endif %}}",
        f"{{{{ macros.ds_add({PULL}, 1)[-1] }}}}",
        "{{ var.json.sizes.train }}",
        "{{ var.value.get('size', 0) }}",
        "{{ conn.cluster.extra_dejson.size }}",
        "{{ dag_run.conf['size'] }}",
        "{{ dag_run.conf.get('size') or 0 }}",
        "{{ ti.try_number }}",
        "{{ (logical_date - prev_start_date_success).days }}",
        "{{ triggering_asset_events.values() | first | last | attr('extra') }}",
        "{{ macros.my_plugin.size() }}",
    ],
)
def test_a_template_that_needs_a_run_is_no_mistake_and_hides_none(template, native):
    options = {"render_template_as_native_obj": native}

    checked = check_dag(one_task({"workers": template}, **options))
    error = refusal(one_task({"workers": template, "max_restarts": -1}, **options))

    assert checked["train"][0]["kind"] == "Job"
    assert [each.parameter for each in checked.unknown["train"]] == ["workers"]
    assert paths(error) == ["max_restarts"]


@pytest.mark.parametrize("native", [False, True], ids=["text", "native"])
@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ params.typo }}", "typo"),
        (f"{{{{ {PULL} | int }}}} {{{{ params.typo }}}}", "typo"),
        ("{{ dag_run.conf.x or 1 }} {{ typo }}", "typo"),
        (f"{{{{ {PULL} | typo }}}}", "typo"),
        ("{{ macros.typo(ds) }}", "typo"),
        ("{{ var.typo.size }}", "typo"),
        ("{{ execution_date }}", "execution_date"),
        ("{{ macros.ds_add('soon', 1) }}", "ValueError"),
        ("{% if %}", "not valid"),
    ],
)
def test_a_mistake_in_a_template_is_named_by_its_place(template, reason, native):
    error = refusal(one_task({"args": ["--a", template]}, render_template_as_native_obj=native))

    (mistake,) = error.mistakes["train"]
    assert mistake.startswith("args[1]: ") and reason in mistake


EVERYTHING = {
    "image": "torch",
    "command": ["python", "train.py"],
    "args": ["--fast"],
    "working_dir": "/work",
    "env_vars": {"A": "b", "B": {"secret": "keys", "key": "b"}},
    "resources_per_worker": {"gpu": 1, "memory": "1Gi"},
    "mounts": {"/data": {"pvc": "data", "read_only": True}, "/host": {"host_path": "/mnt"}},
    "files": {"/a": {"text": "a"}, "/b": {"path": __file__}},
    "code": {"path": str(CHECKOUT / "dags" / "programs"), "exclude": ["*.csv"], "store": "s3://id@bucket"},
    "checkpoints": {"pvc": "models", "sub_path": "team", "previous": True, "resume": "always"},
    "requirements": ["numpy"],
    "pod": {"tolerations": ["all"], "shm_size": "1Gi", "security_context": {"runAsUser": 5}},
    "namespace": "ml",
    "labels": {"team": "vision"},
    "clean_pod_policy": "All",
    "time_limits": {"run": "1h"},
    "tensorboard": {"log_dir": "/data/logs"},
    "restart_on": ["stall", 3],
    "metric_limits": {"loss": {"min": 3, "max": 5}},
    "backend": "native",
    "wait": True,
    "workers": 4,
    "worker": {"resources": {"requests": {"cpu": 1}, "limits": {"cpu": 1}}},
    "job_defaults": {"pod": {"host_network": False}},
}


def places(value, path=()):
    if path:
        yield path
    if isinstance(value, dict | list):
        for step in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[step], (*path, step))


def with_output_at(path, output):
    parameters = copy.deepcopy(EVERYTHING)
    parent = parameters
    for step in path[:-1]:
        parent = parent[step]
    parent[path[-1]] = output
    return parameters


@pytest.mark.parametrize("path", list(places(EVERYTHING)), ids=lambda path: ".".join(map(str, path)))
def test_an_upstream_output_may_stand_anywhere_and_hides_no_other_mistake(path):
    checked = check_dag(one_task(lambda output: with_output_at(path, output)))
    error = refusal(one_task(lambda output: with_output_at(path, output) | {"max_restarts": -1}))

    assert checked["train"][0]["kind"] == "Job"
    assert [each.source for each in checked.unknown["train"]] == ["the output of prepare"]
    assert paths(error) == ["max_restarts"]


def test_the_known_part_of_a_value_is_kept_in_the_manifests(capsys):
    made = one_task(
        lambda output: {
            "image": f"torch:{output['tag']}",
            "mounts": {"/model": output["checkpoints"]},
            "resources_per_worker": {"memory": f"{output['size']}Gi"},
            "env_vars": {f"{output}": "left out"},
        }
    )

    manifests = check_dag(made)["train"]

    main = pod(manifests)["containers"][0]
    assert (main["image"], main["resources"]["limits"]) == (f"torch:{PLACEHOLDER}", {"memory": "2Gi"})
    assert "/model" in [each["mountPath"] for each in main["volumeMounts"]]
    assert "mounts./model: the output of prepare" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        (lambda output: {"mounts": {"model": output}}, "mounts.model"),
        (lambda output: {"mounts": {"/a": output, "/b": {"pvc": "Not Valid"}}}, "mounts./b.pvc"),
        (lambda output: {"mounts": {"/a": {"sub_path": output}}}, "mounts./a"),
        (lambda output: {"pod": {"node_selecter": output}}, "pod.node_selecter"),
        (lambda output: {"env_vars": {"1st": output}}, "env_vars.1st"),
        (lambda output: {"resources_per_worker": {"cpu": output, "memory": "100"}}, "resources_per_worker"),
        (lambda output: {"command": f"mpirun python train.py {output}"}, "command"),
        (lambda output: {"command": "python train.py | tee log", "args": [output]}, "args"),
        (lambda output: {"image": None, "workers": output}, "image"),
        (lambda output: {"job_defaults": output, "workers": 0}, "workers"),
    ],
)
def test_a_mistake_next_to_an_upstream_output_is_found(parameters, expected):
    assert paths(refusal(one_task(parameters, MPIJobOperator))) == [expected]


@pytest.mark.parametrize(
    "parameters",
    [
        lambda output: {"workers": output, "mpirun_args": "-np 8"},
        lambda output: {"resources_per_worker": {"gpu": output}, "mpirun_args": "-np 8"},
        lambda output: {"workers": output, "scheduling": {"gang": "volcano", "min_available": 9}},
        lambda output: {"workers": output, "scheduling": {"gang": "volcano", "min_available": 2}},
        lambda output: {"pod": {"rdma": True, "container_security_context": {"capabilities": output}}},
    ],
)
def test_a_stand_in_that_conflicts_with_another_parameter_is_no_mistake(parameters):
    checked = check_dag(one_task(parameters, MPIJobOperator))

    assert checked["train"] == []
    assert checked.unknown["train"][-1].parameter == "manifests"


@pytest.mark.parametrize("code", [lambda output: output, lambda output: {"path": f"../{output}"}])
@pytest.mark.parametrize("requirements", ["-e .", "requirements/train.txt"])
def test_requirements_may_name_files_in_code_that_is_not_known(code, requirements):
    checked = check_dag(one_task(lambda output: {"code": code(output), "requirements": requirements}))

    assert checked["train"][0]["kind"] == "Job"


@pytest.mark.parametrize("form", [str, yaml.safe_load], ids=["text", "dict"])
def test_a_manifest_may_hold_upstream_outputs(form):
    text = MANIFEST.replace("IMAGE", f"torch:{{{{ {PULL} }}}}").replace("REPLICAS", f'"{{{{ {PULL} }}}}"')

    (job, *_) = check_dag(one_task({"manifest": form(text)}, TrainingJobOperator))["train"]
    wrong = form(text.replace("template:", "restartPolicy: Sometimes\n      template:"))
    error = refusal(one_task({"manifest": wrong, "max_restarts": -1}, TrainingJobOperator))

    assert job["spec"]["pytorchReplicaSpecs"]["Worker"]["replicas"] == 2
    assert paths(error) == ["manifest.spec.pytorchReplicaSpecs.Worker.restartPolicy", "max_restarts"]


@pytest.mark.parametrize("manifest", [lambda output: output, lambda output: f"manifests/{output}.yaml"])
def test_the_parameters_beside_an_unknown_manifest_are_checked(manifest):
    def made(**parameters):
        return one_task(lambda output: {"manifest": manifest(output), **parameters}, TrainingJobOperator)

    assert check_dag(made(launch="per_pod", workers=2)) == {"train": []}
    assert check_dag(made(launcher={"args": ["--fast"]})) == {"train": []}
    assert paths(refusal(made(launch="per_pod", max_restarts=-1))) == ["max_restarts"]


def test_a_task_that_is_mapped_over_literals_is_checked_for_every_index():
    with DAG("mapped", params={"rate": Param(0.0, type="number")}) as made:
        labels = [{"day": "{{ ds }}"}, {"index": "{{ ti.map_index }}"}]
        PyTorchJobOperator.partial(task_id="product", **JOB).expand(workers=[1, 2], labels=labels)
        PyTorchJobOperator.partial(
            task_id="rates", **JOB, env_vars={"VALUE": "{{ params.rate }}"}
        ).expand_kwargs([{"params": {"rate": 0.1}}, {"params": {"rate": 0.2}}, {"workers": 2}])
        PyTorchJobOperator.partial(task_id="empty", **JOB).expand(workers=[])

    checked = check_dag(made)

    roots = [job.manifests[0]["metadata"] for job in checked.jobs["product"]]
    assert [each["labels"].get("index") or each["labels"]["day"] for each in roots] == [
        "2026-01-01",
        "1",
        "2026-01-01",
        "3",
    ]
    assert [variable(job.manifests) for job in checked.jobs["rates"]] == ["0.1", "0.2", "0.0"]
    assert checked["rates"] == [each for job in checked.jobs["rates"] for each in job.manifests]
    assert checked["empty"] == []
    assert made.get_task("rates").params["rate"] == 0.0


def test_expand_kwargs_with_an_argument_that_the_operator_lacks_is_a_mistake():
    with DAG("mapped") as made:
        sizes = [{"workers": 2}, {"wrokers": prepare()}, {"image": "twice"}]
        PyTorchJobOperator.partial(task_id="train", **JOB).expand_kwargs(sizes)

    lines = str(refusal(made)).splitlines()

    assert lines[1::2] == ["  train[1]", "  train[2]"]
    assert "wrokers" in lines[2] and "image" in lines[4]


@pytest.mark.parametrize(
    "expand",
    [
        lambda given: PyTorchJobOperator.partial(**given, **JOB).expand(workers=prepare()),
        lambda given: PyTorchJobOperator.partial(**given, **JOB).expand(
            args=prepare().map(str), workers=[1, 2]
        ),
        lambda given: PyTorchJobOperator.partial(**given, **JOB).expand(workers=[prepare(), 2]),
        lambda given: PyTorchJobOperator.partial(**given, args=["{{ params.rate }}"]).expand_kwargs(
            prepare()
        ),
        lambda given: PyTorchJobOperator.partial(**given).expand_kwargs([prepare(), JOB]),
        lambda given: MPIJobOperator.partial(**given, **JOB, mpirun_args="-np 8").expand_kwargs(prepare()),
        lambda given: TrainingJobOperator.partial(**given).expand_kwargs(prepare()),
        lambda given: task.mpi(**given, image="mpi")(fit).partial(epochs=1).expand(rate=prepare()),
        lambda given: task.mpi(**given, image="mpi")(fit).expand_kwargs(prepare()),
    ],
)
def test_a_task_that_is_mapped_over_an_upstream_output_is_checked_as_far_as_it_is_known(expand):
    with DAG("good") as good:
        expand({"task_id": "train"})
    with DAG("bad") as bad:
        expand({"task_id": "train", "max_restarts": -1})

    assert "the output of prepare" in [each.source for each in check_dag(good).unknown["train"]]
    assert paths(refusal(bad)) == ["max_restarts"]


def fit(rate, epochs):
    return rate * epochs


def test_a_task_in_a_mapped_group_is_checked_for_every_index():
    @task_group
    def group(size):
        PyTorchJobOperator(task_id="train", **JOB, workers=size)

    with DAG("groups") as made:
        group.override(group_id="literal").expand(size=[1, 0])
        group.override(group_id="kwargs").expand_kwargs([{"size": 0}, {"size": 1}])
        group.override(group_id="upstream").expand(size=prepare())

    error = refusal(made)

    assert "  literal.train[1]\n" in str(error) and "  kwargs.train[0]\n" in str(error)
    assert list(error.mistakes) == ["literal.train", "kwargs.train"]
    assert error.unknown == {"upstream.train": [Unknown("workers", "the output of prepare")]}


def test_a_function_that_cannot_be_sent_hides_no_other_mistake():
    with DAG("functions") as made:

        @task.mpi(image="mpi", workers=0)
        def outside():
            return JOB

        @task.mpi(image="mpi")
        def context(ti):
            return ti

        outside()
        context()
        task.mpi(task_id="arguments", image="mpi")(fit).partial(epochs=1).expand(rate=[0.1, float("nan")])
        task.mpi(task_id="no_wait", image="mpi", wait=False)(fit)(prepare(), 1)

    error = refusal(made)

    assert ["uses JOB" in line for line in error.mistakes["outside"]] == [True, False]
    assert "its argument ti" in error.mistakes["context"][0]
    assert "  arguments[1]\n" in str(error)
    assert paths(error, "no_wait") == ["wait"]


class OwnOperator(PyTorchJobOperator):
    def __init__(self, *, size, **parameters):
        super().__init__(workers=size * 2, **parameters)

    def execute(self, context):
        self.command = "python train.py"
        return super().execute(context)


def test_what_a_subclass_or_a_function_computes_in_a_run_is_unknown():
    with DAG("own") as made:
        OwnOperator(task_id="plain", image="torch", size=1)
        OwnOperator.partial(task_id="mapped", image="torch").expand(size=prepare())
        PyTorchJobOperator(task_id="callable", image="torch", command=lambda context, jinja_env: 1 / 0)

    unknown = check_dag(made).unknown

    assert unknown["plain"] == [Unknown("further parameters", "OwnOperator.execute()")]
    assert [each.parameter for each in unknown["mapped"] + unknown["callable"]] == [
        "all parameters",
        "command",
    ]


@needs_3_4
def test_a_task_in_a_loop_is_checked_once():
    @task_group
    def passes():
        PyTorchJobOperator(task_id="train", **JOB, args=["{{ loop.index }}"])

    with DAG("loops") as made:
        passes.loop(max_iterations=3)

    assert check_dag(made).unknown == {"passes.train": [Unknown("args[0]", "loop.index")]}


def test_a_warning_is_printed(capsys):
    check_dag(one_task({"env_vars": {"RANK": "0"}}))

    assert capsys.readouterr().out.startswith("Warnings:\n  train\n    The job sets RANK itself")


def test_the_dag_is_not_changed():
    made = one_task(
        lambda output: {"args": ["{{ params.rows.append(1) }}", output], "workers": "{{ params.size }}"},
        params={"size": Param(1, type="integer"), "rows": []},
    )
    train = made.get_task("train")
    before = repr(vars(train)), made.params.dump(), made.task_ids

    first = check_dag(made, params={"size": 3})

    assert (repr(vars(train)), made.params.dump(), made.task_ids) == before
    assert made.params["rows"] == []
    assert check_dag(made, params={"size": 3}) == first


def test_a_dry_run_prints_and_returns_what_check_dag_returns(capsys):
    made = one_task(lambda output: {"workers": "{{ params.size }}", "args": [output]}, params={"size": 2})
    train = made.get_task("train")

    manifests = train.dry_run()

    printed = capsys.readouterr().out
    assert [each["kind"] for each in yaml.safe_load_all(printed)] == [each["kind"] for each in manifests]
    assert "# Not checked, since only a run knows it: args[0]: the output of prepare\n" in printed
    assert manifests == check_dag(made)["train"]
    with pytest.raises(InvalidJobError, match="workers: must be greater"):
        train.dry_run(params={"size": 0})


def test_a_mapped_task_has_a_dry_run_also_in_a_copy_of_its_dag(capsys):
    with DAG("mapped") as made:
        sweep = PyTorchJobOperator.partial(task_id="sweep", **JOB).expand(workers=[1, 2])
        wrong = PyTorchJobOperator.partial(task_id="wrong", **JOB).expand_kwargs([{"workers": 0}])

    manifests = sweep.dry_run()

    assert len(list(yaml.safe_load_all(capsys.readouterr().out))) == len(manifests)
    assert copy.deepcopy(made).get_task("sweep").dry_run() == manifests
    with pytest.raises(InvalidJobError, match="workers"):
        wrong.dry_run()


WITHOUT_SERVICES = """
import os, runpy, sys
from airflow.sdk import DAG
from airflow_mpi_provider.testing import check_dag

dags = []
DAG.__exit__ = lambda self, *error, end=DAG.__exit__: dags.append(self) or end(self, *error)
for path in sys.argv[1:]:
    runpy.run_path(path)

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "sqlite3.connect", "subprocess.Popen", "os.putenv"):
        os.write(2, f"{event} {arguments}".encode())
        os._exit(1)

sys.addaudithook(refuse)
print(sum(len(check_dag(dag)) for dag in dags))
"""


def test_the_example_dags_pass_with_no_database_network_or_process():
    files = sorted((CHECKOUT / "dags").glob("*.py"))

    output = subprocess.check_output([sys.executable, "-c", WITHOUT_SERVICES, *files], text=True)

    assert int(output.splitlines()[-1]) >= len(files)
