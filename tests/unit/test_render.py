"""From specs to manifests: the contract with the runner, and what no sandbox can show."""

import base64
import json
import re
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_mpi_provider.agent import channel
from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.job.spec.command_line import literal
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.renderer import Target, render, unsupported_reason
from airflow_mpi_provider.runner.parsing.job_file import load_job_file
from airflow_mpi_provider.runner.parsing.parse import parse_job
from sandbox.layout import CHECKOUT

NATIVE, KUBEFLOW, V1 = Target("native", "ns"), Target("kubeflow", "ns"), Target("kubeflow", "ns", "v1")
TASK = tracking.TaskKey(dag_id="dag", task_id="train", run_id="run")
ATTEMPT = tracking.Attempt(job_id="0123456789" + "a" * 22, task=TASK, context={"AIRFLOW_CTX_DAG_ID": "dag"})
NAME = "train-0123456789-0"

MPI = {"kind": "mpi", "workers": 2}
CHAINER = {"kind": "chainer", "worker_sets": {"a": {}, "b": {"replicas": 2}}}
MXNET = {"kind": "mxnet", "workers": 2}
EVERY_FORM = [
    pytest.param(job, target, id=f"{job['kind']}-{target.version or target.backend}")
    for job, target in [
        *((job, target) for job in (MPI, CHAINER, MXNET) for target in (NATIVE, KUBEFLOW)),
        (MPI, V1),
    ]
]


def spec_of(job):
    return parse_job(None, {"kind": "mpi", "image": "trainer", "command": ["train"]} | job, CHECKOUT)


def plan_of(job, target=NATIVE, attempt=ATTEMPT):
    return render(spec_of(job), attempt, target)


def templates(value):
    """Every pod template within a manifest or a list of them."""
    if isinstance(value, dict) and "template" in value:
        return [value["template"]]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [template for part in parts for template in templates(part)]


def pod(plan, role):
    found = templates(plan.manifests)
    return next(each for each in found if each["metadata"]["labels"].get(tracking.ROLE) == role)


def main(plan, role):
    return pod(plan, role)["spec"]["containers"][0]


def environment(container):
    return {entry["name"]: entry.get("value", entry.get("valueFrom")) for entry in container["env"]}


def one(plan, kind):
    [found] = [manifest for manifest in plan.children if manifest["kind"] == kind]
    return found


def record(plan):
    return tracking.Record.model_validate_json(plan.root["metadata"]["annotations"][tracking.RECORD])


@pytest.mark.parametrize(("job", "target"), EVERY_FORM)
def test_every_object_and_pod_can_be_tracked(job, target):
    plan = plan_of(job | {"labels": {"team": "a"}, "annotations": {"note": "b"}, "max_restarts": 5}, target)

    root = plan.root["metadata"]
    ours = ATTEMPT.labels(root["name"]) | {"team": "a"}
    assert root["labels"] == ours | ATTEMPT.root_labels(root["name"], job["kind"])
    assert set(root["annotations"]) == {"note", tracking.RECORD, tracking.INCOMPLETE}
    assert record(plan).max_restarts == 5
    assert plan.release == (target is NATIVE) == plan.root["spec"].get("suspend", False)
    for manifest in plan.manifests:
        assert manifest["metadata"]["name"].startswith(NAME)
        assert manifest["metadata"]["namespace"] == "ns"
        assert ours.items() <= manifest["metadata"]["labels"].items()
    found = templates(plan.manifests)
    assert {each["metadata"]["labels"][tracking.ROLE] for each in found} == set(record(plan).pods)
    for template in found:
        metadata, container = template["metadata"], template["spec"]["containers"][0]
        assert ours.items() <= metadata["labels"].items()
        assert metadata["annotations"]["note"] == "b"
        assert metadata["annotations"][tracking.MAIN_CONTAINER] == container["name"]
        assert (tracking.WRAPPED in metadata["annotations"]) == (container["command"][-1] == "lead")
        assert environment(container)["AIRFLOW_CTX_DAG_ID"] == "dag"
    assert "ttlSeconds" not in json.dumps(plan.manifests)


def test_a_job_that_nobody_supervises_still_replaces_evicted_workers():
    unattended = record(plan_of(MPI, attempt=ATTEMPT.model_copy(update={"supervised": False})))
    assert (unattended.unattended, unattended.replaces_workers, unattended.max_restarts) == (True, True, 3)


@pytest.mark.parametrize(
    ("job", "roles"),
    [
        (MPI, ["launcher", "worker"]),
        (CHAINER, ["master", "worker-a", "worker-b"]),
        (MXNET, ["scheduler", "server", "worker"]),
    ],
)
def test_native_jobs_are_named_for_their_roles(job, roles):
    jobs = [
        manifest for manifest in plan_of(job | {"max_restarts": 0}).manifests if manifest["kind"] == "Job"
    ]

    assert [each["metadata"]["name"] for each in jobs] == [f"{NAME}-{role}" for role in roles]
    for each in jobs:
        rule = each["spec"]["podFailurePolicy"]["rules"][-1]
        limit = "backoffLimitPerIndex" if rule["action"] == "FailIndex" else "backoffLimit"
        assert (each["spec"][limit], rule["onPodConditions"][0]["type"]) == (0, "DisruptionTarget")


GUARANTEED = {"limits": {"cpu": "2", "memory": "1Gi"}}
SMALL = {"cpu": "100m", "memory": "32Mi"}


@pytest.mark.parametrize(
    ("resources", "minimum", "requests"),
    [
        (None, None, {"cpu": "0", "memory": "0"}),
        ({"requests": {"cpu": "2"}}, None, {"cpu": "0"}),
        (GUARANTEED, None, SMALL),
        ({"requests": {"cpu": "2"}}, {}, SMALL),
        ({"requests": {"cpu": "2"}}, {"memory": "64Mi", "cpu": "10m"}, SMALL | {"memory": "64Mi"}),
    ],
)
def test_the_events_container_asks_only_for_what_the_namespace_or_the_pods_class_needs(
    resources, minimum, requests
):
    job = {"kind": "pytorch", "resources_per_worker": resources}
    plan = plan_of(job, Target("native", "ns", container_minimum=minimum))

    events = pod(plan, "master")["spec"]["containers"][-1]

    assert (events["name"], events.get("resources", {}).get("requests")) == (channel.CONTAINER, requests)


@pytest.mark.parametrize("target", [NATIVE, KUBEFLOW, V1])
def test_horovod_mnist(target):
    path = CHECKOUT / "dags/jobs/horovod_mnist.yaml"
    plan = render(parse_job(None, load_job_file(path), path.parent), ATTEMPT, target)

    assert " ".join(main(plan, "launcher")["args"]) == (
        "mpirun -np 2 --allow-run-as-root -bind-to none -map-by slot -x LD_LIBRARY_PATH -x PATH "
        "-mca pml ob1 -mca btl ^openib python /examples/tensorflow_mnist.py"
    )
    assert main(plan, "launcher")["resources"]["limits"] == {"cpu": "1", "memory": "2Gi"}
    assert main(plan, "worker")["resources"]["limits"] == {"cpu": "2", "memory": "4Gi"}
    assert record(plan).pods == {"launcher": 1, "worker": 2}


def test_slots_follow_gpus_and_a_literal_count_stands():
    sets = {"gpu": {"resources": {"gpu": 4}}, "cpu": {"replicas": 2}}
    plan = plan_of({"kind": "chainer", "worker_sets": sets, "mpirun_args": "-np 3"})

    assert one(plan, "ConfigMap")["data"]["hostfile"].replace(NAME, "N").splitlines() == [
        "N-master-0 slots=1",
        "N-worker-gpu-0.N.ns.svc slots=4",
        "N-worker-cpu-0.N.ns.svc slots=1",
        "N-worker-cpu-1.N.ns.svc slots=1",
    ]
    assert main(plan, "master")["args"].count("-np") == 1
    assert environment(main(plan, "worker"))["AIRFLOW_MPI_NP"] == "3"


@pytest.mark.parametrize(
    ("job", "target", "asked", "given"),
    [
        (MPI, KUBEFLOW, "All", "Running"),
        (MPI, V1, "All", "Running"),
        (MPI, KUBEFLOW, "None", "None"),
        (MXNET, KUBEFLOW, "All", "None"),
    ],
)
def test_the_controller_cleans_only_what_holds_no_logs(job, target, asked, given):
    plan = plan_of(job | {"clean_pod_policy": asked}, target)

    assert (plan.root["spec"]["runPolicy"]["cleanPodPolicy"], record(plan).clean_pod_policy) == (given, asked)


@pytest.mark.parametrize(("job", "target"), EVERY_FORM)
def test_the_deadline_leaves_room_for_start_up_and_counts_earlier_attempts(job, target):
    later = ATTEMPT.model_copy(update={"run_seconds": 600})
    plan = plan_of(job | {"time_limits": {"run": "1h", "start": 100}}, target, later)

    assert '"activeDeadlineSeconds": 3100' in json.dumps(plan.root)
    assert "am_run_limit=3000\n" in one(plan, "ConfigMap")["data"]["settings.sh"]


@pytest.mark.parametrize(
    ("job", "target", "reason"),
    [
        (MXNET | {"worker": {"overrides": {1: {"node_name": "big"}}}}, KUBEFLOW, "worker.overrides"),
        (MPI | {"transport": "agent"}, V1, "with kubectl"),
        (MPI | {"scheduling": {"kueue": "team"}}, V1, "Kueue does not manage"),
        (MPI | {"scheduling": {"gang": "volcano", "min_available": 2}}, NATIVE, "admitted whole"),
        (CHAINER | {"scheduling": {"gang": "volcano"}}, KUBEFLOW, "no gang scheduling"),
        (CHAINER | {"pod": {"service_account_name": "mine"}}, KUBEFLOW, "service account"),
        (MPI | {"mpi_implementation": "MPICH"}, V1, "Open MPI only"),
        (MPI | {"ssh": {"port": 22}}, V1, "with kubectl"),
        (MPI | {"backoff_limit": 1}, V1, "backoff_limit"),
    ],
)
def test_what_a_target_cannot_express_is_refused_with_the_reason(job, target, reason):
    assert reason in unsupported_reason(spec_of(job), target)
    with pytest.raises(InvalidJobError, match=reason):
        plan_of(job, target)


def test_an_unknown_version_is_refused_with_the_known_ones():
    with pytest.raises(InvalidJobError, match="v2beta1 or v1"):
        plan_of(MPI, Target("kubeflow", "ns", "v9"))


@pytest.mark.parametrize(("job", "target"), [({"kind": "chainer"}, NATIVE), (MPI, KUBEFLOW)])
def test_kueue_sees_only_the_root_and_is_left_to_release_it(job, target):
    plan = plan_of(job | {"scheduling": {"kueue": "team", "priority_class": "high"}}, target)

    wanted = {"kueue.x-k8s.io/queue-name": "team", "kueue.x-k8s.io/priority-class": "high"}
    assert wanted.items() <= plan.root["metadata"]["labels"].items()
    assert "kueue" not in json.dumps([plan.root["spec"], [each["metadata"] for each in plan.children]])
    assert not plan.release


@pytest.mark.parametrize("job", [MPI, CHAINER, MXNET, MPI | {"kind": "pytorch"}])
def test_kueue_gets_the_pods_of_several_jobs_as_one_group(job):
    plan = plan_of(job | {"scheduling": {"kueue": "team"}, "time_limits": {"run": 60}})

    assert "kueue" not in json.dumps([each["metadata"]["labels"] for each in plan.manifests])
    assert plan.release and "activeDeadlineSeconds" not in json.dumps(plan.manifests)
    for metadata in (template["metadata"] for template in templates(plan.manifests)):
        assert metadata["labels"]["kueue.x-k8s.io/pod-group-name"] == NAME
        assert int(metadata["annotations"]["kueue.x-k8s.io/pod-group-total-count"]) == sum(
            record(plan).pods.values()
        )


def test_autoscalers_are_told_to_leave_the_pods_unless_the_user_says_otherwise():
    karpenter, autoscaler = "karpenter.sh/do-not-disrupt", "cluster-autoscaler.kubernetes.io/safe-to-evict"
    job = MPI | {"annotations": {autoscaler: "true"}, "code": {"git": "https://example.org/code"}}

    for template in templates(plan_of(job).manifests):
        assert [template["metadata"]["annotations"][key] for key in (karpenter, autoscaler)] == [
            "true",
            "true",
        ]
        assert all(
            each["resources"]["requests"]
            for key in ("containers", "initContainers")
            for each in template["spec"][key]
        )
    assert "resources" not in main(plan_of(MPI, Target("native", "ns", container_minimum={})), "launcher")


@pytest.mark.parametrize(
    ("params", "agent"),
    [
        ({}, True),
        (
            {"command": None, "launcher": {"command": "horovodrun -np 2 python train.py; ssh $HOST ls -t"}},
            True,
        ),
        ({"transport": "agent", "worker": {"image": "another"}}, True),
        ({"worker": {"image": "another"}}, False),
        ({"worker": {"env_vars": {"PATH": "/opt/bin"}}}, False),
        ({"transport": "ssh"}, False),
        ({"ssh": {"port": 2200}}, False),
        ({"mpirun_args": "--mca plm_rsh_agent my-ssh"}, False),
        ({"command": None, "launcher": {"command": "scp -P 2222 data $HOST: && mpirun train"}}, False),
        ({"command": None, "launcher": {"command": "ssh -fN -L 1:a:1 $HOST; mpirun train"}}, False),
    ],
)
def test_auto_takes_the_agent_only_where_that_changes_nothing(params, agent):
    plan = plan_of(MPI | params)
    [scripts] = [each for each in plan.children if each["kind"] == "ConfigMap"]
    assert ("am_may_dial=1\n" in scripts["data"]["settings.sh"]) is agent
    assert record(plan).agent


def test_a_native_volcano_gang_holds_every_pod():
    scheduling = {"gang": "volcano", "volcano_queue": "research", "priority_class": "high"}
    plan = plan_of(MPI | {"scheduling": scheduling, "resources_per_worker": {"cpu": "250m", "gpu": 2}})

    assert one(plan, "PodGroup")["spec"] == {
        "minMember": 3,
        "minResources": {"cpu": "0.51", "memory": str(64 * 2**20), "nvidia.com/gpu": "4"},
        "queue": "research",
        "priorityClassName": "high",
    }
    for template in templates(plan.manifests):
        assert template["metadata"]["annotations"]["scheduling.k8s.io/group-name"] == NAME
        assert template["spec"]["schedulerName"] == "volcano"


def test_a_native_coscheduling_gang_holds_every_pod():
    plan = plan_of(MXNET | {"scheduling": {"gang": "scheduler-plugins"}})

    assert one(plan, "PodGroup")["spec"]["minMember"] == 4
    assert {
        each["metadata"]["labels"]["scheduling.x-k8s.io/pod-group"] for each in templates(plan.manifests)
    } == {NAME}


def test_a_controllers_gang_includes_the_launcher_from_the_start():
    plan = plan_of(MPI | {"scheduling": {"gang": "volcano"}}, KUBEFLOW)

    assert plan.root["spec"]["runPolicy"]["schedulingPolicy"] == {"minAvailable": 3}
    assert "launcherCreationPolicy" not in plan.root["spec"]
    assert record(plan).gang == "volcano"


@pytest.mark.parametrize(("rdma", "resource"), [(True, "rdma/hca"), ("vpc.amazonaws.com/efa",) * 2])
def test_rdma_gives_workers_a_device_and_locked_memory(rdma, resource):
    plan = plan_of(MPI | {"pod": {"rdma": rdma}})

    assert main(plan, "worker")["resources"] == {"requests": {resource: "1"}, "limits": {resource: "1"}}
    assert main(plan, "worker")["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
    assert resource not in str(main(plan, "launcher")["resources"])


def test_gpu_topology_means_what_it_does_in_arena():
    plan = plan_of(MPI | {"pod": {"gpu_topology": True}, "resources_per_worker": {"gpu": 2}})

    worker, container = pod(plan, "worker"), main(plan, "worker")
    assert container["resources"]["limits"] == {"aliyun.com/gpu": "2"}
    assert (worker["spec"]["hostNetwork"], worker["spec"]["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")
    assert {"gpu-topology": NAME, "gpu-topology-replica": "2"}.items() <= worker["metadata"]["labels"].items()
    assert container["ports"][0]["hostPort"] > 1024


def test_parameters_lie_over_the_template_and_leave_it_unchanged():
    own = {"name": "main", "env": [{"name": "A", "value": "under"}], "resources": {"requests": {"cpu": "8"}}}
    template = {
        "metadata": {"labels": {"sidecar.istio.io/inject": "true"}},
        "spec": {"containers": [{"name": "proxy", "image": "proxy"}, own], "nodeSelector": {"zone": "a"}},
    }
    options = {"template": template, "node_selector": {"disk": "ssd"}, "service_account_name": "mine"}
    spec = spec_of(
        MPI | {"pod": options, "env_vars": {"A": "over"}, "resources_per_worker": {"limits": {"cpu": 2}}}
    )
    digest = spec.digest()

    worker = pod(render(spec, ATTEMPT, NATIVE), "worker")

    first, sidecar = worker["spec"]["containers"]
    assert (first["image"], environment(first)["A"]) == ("trainer", "over")
    assert first["resources"] == {"limits": {"cpu": "2"}}
    assert sidecar == {"name": "proxy", "image": "proxy"}
    assert worker["spec"]["nodeSelector"] == {"zone": "a", "disk": "ssd"}
    assert worker["metadata"]["labels"]["sidecar.istio.io/inject"] == "true"
    assert "automountServiceAccountToken" not in worker["spec"]
    assert spec.digest() == digest


@pytest.mark.parametrize(
    ("sshd", "mpirun_args", "ports"),
    [
        ("mkdir -p 1; sshd -De -p 2200", [], ["2200"]),
        (["/usr/sbin/sshd", "-D", "-o", "Port=2201"], [], ["2201"]),
        ("sshd -Df /my/config", ["-mca", "plm_rsh_args", "-p 2202"], ["2202"]),
        ("sshd -D; mkdir -p 1", [], []),
    ],
)
def test_the_users_own_sshd_is_called_on_the_port_that_the_job_spells(sshd, mpirun_args, ports):
    plan = plan_of(MPI | {"ssh": {"command": sshd}, "mpirun_args": mpirun_args})

    assert re.findall(r"Port (\d+)", one(plan, "ConfigMap")["data"]["ssh_config"]) == ports


def test_mxnet_pods_know_their_place():
    plan = plan_of(MXNET | {"servers": 2})

    seen = environment(main(plan, "worker"))
    assert seen["DMLC_PS_ROOT_URI"] == f"{pod(plan, 'scheduler')['spec']['hostname']}.{NAME}.ns.svc"
    config = json.loads(seen["MX_CONFIG"].replace("$(AIRFLOW_MPI_INDEX)", "1"))
    assert config["task"] == {"type": "worker", "index": 1}
    assert config["cluster"]["server"][1] == {"url": f"{NAME}-server-1", "port": 9091}


def test_each_job_has_its_own_keys_and_none_is_shown():
    job = MPI | {"files": {"/etc/token": {"text": "s3cret"}}}
    plan, other = plan_of(job), plan_of(job)
    values = [value for each in plan.children if each["kind"] == "Secret" for value in each["data"].values()]

    assert len(values) == 6
    assert [value for value in values if value in json.dumps(other.manifests)] == [
        base64.b64encode(b"s3cret").decode()
    ]
    assert not [value for value in (*values, "s3cret") if value in json.dumps(plan.shown())]


@pytest.mark.parametrize("job", [MPI | {"workers": 9999}, MXNET | {"workers": 9998}])
def test_the_largest_job_fits_the_api_server(job):
    plan = plan_of(job | {"name": "x" * 99}, Target("native", "n" * 63))

    assert max(len(json.dumps(manifest)) for manifest in plan.manifests) < 2**20
    assert max(len(str(value)) for value in environment(main(plan, "worker")).values()) < 2**17


def test_a_chainer_jobs_name_leaves_room_for_its_sets():
    job = {"kind": "chainer", "name": "x" * 99, "worker_sets": {"s" * 14: {}}}

    assert len(plan_of(job, KUBEFLOW).root["metadata"]["name"]) + 14 == 41


@settings(derandomize=True)
@given(st.text("$()A\\ "))
def test_kubernetes_expands_escaped_text_back_to_itself(text):
    expanded = re.sub(r"\$\$|\$\([^)]*\)", lambda match: "$" if match[0] == "$$" else "!", literal(text))

    assert expanded == text


def test_settings_reach_the_scripts_as_text():
    setup = "echo 'a' \"$(b)\" `c` \\\n# d"
    text = one(plan_of(MPI | {"setup": setup}), "ConfigMap")["data"]["settings.sh"]

    assert subprocess.check_output(["sh", "-c", f'{text}printf %s "$am_setup"'], text=True) == setup
