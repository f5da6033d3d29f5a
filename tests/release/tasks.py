"""Varied tasks, written with public names alone. `f7b5c75.json` has their digests: add, and never edit."""

from datetime import date, timedelta

from airflow.sdk import DAG, task
from kubernetes.client import V1EnvVar, V1ResourceRequirements, V1Toleration

from airflow_mpi_provider import (
    ChainerJobOperator,
    MPIJobOperator,
    MXNetJobOperator,
    PyTorchJobOperator,
    TrainingJobOperator,
)
from tests.support.manifests import chainer_job, config_map, mpi_job, mx_job, role, service

IMAGE = "registry.example/trainer:1.4"
RUN = {"image": IMAGE, "command": ["python", "train.py"]}
CLAIM = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}}

MPI = {
    "least": RUN,
    "shell_line": {"image": IMAGE, "command": "python train.py | tee log", "shell": "bash", "setup": ". env"},
    "arguments": RUN | {"args": [1.1, 7, True, date(2026, 1, 2), {"a": 1}, "$HOME", "é"]},
    "line_and_arguments": {"image": IMAGE, "command": "python train.py", "args": ["--day", "{{ ds }}"]},
    "sized": RUN | {"workers": "4", "slots_per_worker": 2, "mpirun_args": "-np 6 -x PATH --bind-to none"},
    "mpich": RUN | {"mpi_implementation": "mpich", "ssh": {"port": 2200, "home": "/home/u/.ssh"}},
    "own_line": {"image": IMAGE, "workers": 2, "launcher": {"command": "horovodrun -np 2 python t.py"}},
    "resources": RUN | {"resources_per_worker": {"cpu": "500m", "memory": "32Gi", "gpu": 4}},
    "requests_and_limits": RUN
    | {"resources_per_worker": {"requests": {"cpu": 0.5, "memory": 2**30}, "limits": {"amd.com/gpu": 1}}},
    "variables": RUN
    | {
        "env_vars": {
            "A": 1,
            "B": {"secret": "s", "key": "k"},
            "C": {"config_map": "c", "key": "k"},
            "D": None,
        }
    },
    "client_objects": RUN
    | {
        "env_vars": [V1EnvVar(name="A", value="1")],
        "resources_per_worker": V1ResourceRequirements(limits={"cpu": "2"}),
        "pod": {"tolerations": [V1Toleration(key="gpu", operator="Exists")]},
    },
    "storage": RUN
    | {
        "mounts": {"/a": {"pvc": "a", "sub_path": "x", "read_only": True}, "/b": {"host_path": "/b"}},
        "files": {"/etc/t.ini": {"text": "a = 1\r\n"}, "/bin/run": {"text": "#!/bin/sh\ntrue\n"}},
        "working_dir": "/work",
    },
    "local_files": RUN | {"files": {"/job.yaml": {"path": "../unit/stored/job-v1.yaml"}}},
    "local_code": RUN | {"code": {"path": "code"}},
    "git": RUN | {"code": {"git": "https://git.example/t.git", "ref": "v1", "secret": "login"}},
    "pod": RUN
    | {
        "pod": {
            "node_selector": {"pool": "gpu"},
            "tolerations": ["all", "a=b:NoSchedule"],
            "shm_size": "8Gi",
            "rdma": True,
            "host_network": True,
            "image_pull_secrets": "hub",
            "termination_grace_period": "2m",
            "security_context": {"runAsUser": 1000},
            "template": {"spec": {"containers": [{"name": "side", "image": "side", "args": ["x"]}]}},
        },
        "worker": {"image": "other", "labels": {"a": "b"}},
    },
    "policies": RUN
    | {
        "name": "nightly",
        "namespace": "training",
        "labels": {"team": "a"},
        "annotations": {"note": "any text"},
        "clean_pod_policy": None,
        "time_limits": {"queued": "1h", "start": None, "run": timedelta(hours=2), "stall": 600, "keep": 0},
        "max_restarts": 0,
        "backoff_limit": 2,
        "scheduling": {"gang": "volcano", "volcano_queue": "q", "priority_class": "high"},
        "tensorboard": {"log_dir": "/logs"},
        "network_policy": True,
    },
    "defaults": {"command": ["t"], "job_defaults": {"image": IMAGE, "servers": 2, "env_vars": {"A": "1"}}},
    "attended": RUN | {"deferrable": True, "get_logs": False, "backend": "native", "kubernetes_conn_id": "c"},
    "healing": RUN | {"transport": "ssh", "restart_on": ["stall", 3], "progress_pattern": r"step \d+"},
    "reading": RUN | {"log_ranks": [0], "metric_patterns": {"loss": r"loss (\S+)"}},
    "from_airflow": RUN
    | {"env_vars": {"A": {"connection": "hub", "field": "password"}, "B": {"variable": "v"}}},
    "requirements": RUN | {"requirements": ["tqdm==4.66.0", "numpy"]},
    "default_queue": RUN | {"job_defaults": {"scheduling": {"kueue": "gpus"}}},
    "priority_over_default_queue": RUN
    | {"job_defaults": {"scheduling": {"kueue": "gpus"}}, "scheduling": {"priority_class": "high"}},
}
PYTORCH = {
    "least": RUN,
    "sized": RUN | {"workers": 4, "slots_per_worker": 2, "resources_per_worker": {"gpu": 2}},
    "own_line": {"image": IMAGE, "workers": 2, "command": "torchrun train.py"},
    "local_code": RUN | {"code": {"path": "code"}, "worker": {"env_vars": {"A": "1"}}},
}
CHAINER = {
    "least": RUN,
    "sets": RUN | {"master": {"slots": 2}, "worker_sets": {"a": {"replicas": 2}, "b": {"slots": 4}}},
}
MXNET = {
    "least": RUN,
    "overrides": RUN
    | {
        "workers": 3,
        "servers": 2,
        "scheduler": {"command": "s"},
        "worker": {"overrides": {1: {"args": [1]}}},
    },
}


def pytorch_job(elastic_policy=None, **replicas):
    roles = {name: role("pytorch", count, command=["torchrun", "t.py"]) for name, count in replicas.items()}
    spec = {"pytorchReplicaSpecs": roles} | ({"elasticPolicy": elastic_policy} if elastic_policy else {})
    return {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": {"name": "old"}, "spec": spec}


MANIFESTS = {
    "v2beta1": {"manifest": mpi_job(slotsPerWorker=2, runPolicy={"cleanPodPolicy": "Running"})},
    "v1": {"manifest": mpi_job("v1"), "workers": 3, "env_vars": {"A": "1"}},
    "v1alpha2": {"manifest": mpi_job("v1alpha2", mpiDistribution="IntelMPI", backoffLimit=1)},
    "no_workers": {"manifest": mpi_job(worker=role(replicas=0), runLauncherAsWorker=True)},
    "with_objects": {"manifest": [config_map(a="1"), mpi_job(), service({"job-name": "old"}), CLAIM]},
    "chainer": {"manifest": chainer_job(big=role("chainer", 2)), "workers": 4},
    "mxnet": {"manifest": mx_job("v1beta1"), "servers": 2},
    "mxnet_alone": {"manifest": mx_job(roles={"Worker": role("mxnet", 1)})},
    "pytorch": {"manifest": pytorch_job(Master=1, Worker=2)},
    "pytorch_resized": {"manifest": pytorch_job(Master=1, Worker=2), "workers": 5},
    "pytorch_workers_alone": {"manifest": pytorch_job(Worker=3)},
    "pytorch_elastic": {"manifest": pytorch_job({"rdzvBackend": "c10d", "maxReplicas": 4}, Worker=2)},
}

with DAG("released") as DAG_OF_ALL:
    for operator, cases in {
        MPIJobOperator: MPI,
        ChainerJobOperator: CHAINER,
        MXNetJobOperator: MXNET,
        PyTorchJobOperator: PYTORCH,
        TrainingJobOperator: MANIFESTS,
    }.items():
        for name, parameters in cases.items():
            operator(task_id=f"{operator.__name__}.{name}", **parameters)

    @task.mpi(image=IMAGE, workers=2)
    def function(rate, options, ds=None):
        return [rate, options, ds]

    @task.mpi(image=IMAGE, files={"/a": {"text": "a"}}, code={"path": "code"})
    def function_with_files():
        pass

    @task.pytorch(image=IMAGE, workers=2)
    def pytorch_function(epochs):
        return epochs

    pytorch_function(3)
    function(0.1, options={"layers": [1, 2]})
    function_with_files()
