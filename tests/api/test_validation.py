"""Whatever is rendered passes the API server's strict validation, under upstream's schemas if present."""

import pytest

from airflow_mpi_provider.job.stored.tracking import Attempt, TaskKey, new_job_id
from airflow_mpi_provider.kubernetes.renderer import Target, render
from airflow_mpi_provider.runner.parsing.job_file import load_job_file
from airflow_mpi_provider.runner.parsing.parse import parse_job
from sandbox.layout import CHECKOUT

EXAMPLES = CHECKOUT / "dags/jobs"
PREFERRED_ZONE = {"weight": 1, "preference": {"matchExpressions": [{"key": "zone", "operator": "Exists"}]}}
EVERY_OPTION = {
    "name": "Ünïcode and a very long name, 2026",
    "setup": "true",
    "working_dir": "/work",
    "env_vars": {"A": "$(B)", "B": {"secret": "s", "key": "k"}, "C": {"config_map": "c", "key": "k"}},
    "resources_per_worker": {"cpu": "500m", "memory": "1Gi", "gpu": 2},
    "mounts": {
        "/data": {"pvc": "data"},
        "/part": {"pvc": "data", "sub_path": "part", "read_only": True},
        "/node": {"host_path": "/mnt"},
        "/secret": {"secret": "s"},
        "/config": {"config_map": "c"},
    },
    "files": {"/etc/a file": {"text": "a"}},
    "code": {"git": "https://git.example/project.git", "ref": "main", "secret": "login"},
    "labels": {"team": "vision"},
    "annotations": {"note": "any text"},
    "time_limits": {"run": "2h"},
    "tensorboard": {"log_dir": "/data/logs"},
    "network_policy": True,
    "pod": {
        "node_selector": {"disk": "ssd"},
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [PREFERRED_ZONE]}},
        "tolerations": ["all", "gpu=yes:NoSchedule", {"key": "spot", "operator": "Exists"}],
        "priority_class_name": "system-cluster-critical",
        "security_context": {"fsGroup": 1000},
        "container_security_context": {"runAsUser": 1000},
        "termination_grace_period": "2m",
        "image_pull_policy": "Always",
        "image_pull_secrets": ["registry"],
        "env_from": [{"secretRef": {"name": "s"}}],
        "volumes": [{"name": "scratch", "emptyDir": {}}],
        "volume_mounts": [{"name": "scratch", "mountPath": "/scratch"}],
        "shm_size": "8Gi",
        "rdma": True,
        "template": {"spec": {"containers": [{"name": "sidecar", "image": "proxy"}]}},
    },
}
VARIATIONS = [
    {},
    EVERY_OPTION,
    {"code": {"path": "../programs"}, "tensorboard": {"log_dir": "logs"}, "clean_pod_policy": "None"},
    {
        "pod": {"gpu_topology": True},
        "resources_per_worker": {"gpu": 1},
        "tensorboard": {"log_dir": "s3://logs"},
    },
]


def validate(kube, example, changes, backend, version=None):
    spec = parse_job(None, load_job_file(EXAMPLES / f"{example}.yaml") | changes, EXAMPLES)
    attempt = Attempt(job_id=new_job_id(), number=12, task=TaskKey(dag_id="d", task_id="t", run_id="r"))
    plan = render(spec, attempt, Target(backend, kube.namespace, version))
    for manifest in plan.manifests:
        # No gang scheduler's definitions are at hand.
        if manifest["kind"] != "PodGroup":
            assert kube.create(manifest, dry_run=True)["kind"] == manifest["kind"]
    # A custom resource's schema knows a template's fields, but not the rules that a pod must meet.
    fields = plan.root["spec"]
    roles = fields.get("mpiReplicaSpecs") or fields.get("mxReplicaSpecs") or fields.get("workerSets", {})
    for role in filter(None, (fields.get("master"), *roles.values())):
        template = role["template"]
        metadata = template["metadata"] | {"name": "check"}
        kube.create({"apiVersion": "v1", "kind": "Pod"} | template | {"metadata": metadata}, dry_run=True)


@pytest.mark.parametrize("backend", ["native", "kubeflow"])
@pytest.mark.parametrize("example", ["mpi", "chainer", "mxnet", "horovod_mnist"])
def test_every_kind_with_every_option(kube, example, backend):
    for changes in VARIATIONS:
        validate(kube, example, changes, backend)


def test_mpijob_v1(api_server_v1, kube):
    for changes in (*VARIATIONS, {"scheduling": {"gang": "volcano", "volcano_queue": "research"}}):
        validate(kube, "mpi", changes, "kubeflow", "v1")


@pytest.mark.parametrize("backend", ["native", "kubeflow"])
def test_the_options_of_single_kinds(kube, backend):
    for example, changes in (
        (
            "mpi",
            {
                "mpi_implementation": "Intel",
                "ssh": {"port": 22, "home": "/home/me/.ssh", "command": "sshd -D"},
            },
        ),
        (
            "mpi",
            {
                "backoff_limit": 2,
                "scheduling": {"gang": "scheduler-plugins", "priority_class": "system-node-critical"},
            },
        ),
        ("mpi", {"workers": 1000, "name": "x" * 99}),
        ("mpi", {"workers": 9999, "name": "x" * 99}),
        ("chainer", {"worker_sets": {}, "backoff_limit": 1}),
        ("chainer", {"worker_sets": {"s" * 14: {"replicas": 9999}}, "name": "x" * 99}),
        ("mxnet", {"workers": 998, "name": "x" * 99, "scheduling": {"gang": "volcano"}}),
    ):
        validate(kube, example, changes, backend)


def test_what_only_plain_jobs_can_express(kube):
    validate(kube, "mxnet", {"workers": 5, "worker": {"overrides": {1: {"node_name": "big"}}}}, "native")
    validate(kube, "chainer", {"worker_sets": {}, "scheduling": {"kueue": "team"}}, "native")
