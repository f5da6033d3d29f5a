"""deploy/ grants what a job needs and no more, and docs/cluster.md works as it is written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import sandbox
from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.stored.tracking import Attempt, new_job_id
from airflow_mpi_provider.kubernetes.backend.select_controller import needed_permissions
from airflow_mpi_provider.kubernetes.client.resources import Resource
from airflow_mpi_provider.kubernetes.controllers import candidates
from airflow_mpi_provider.kubernetes.renderer import Target, render
from airflow_mpi_provider.runner.parsing.parse import parse_job
from sandbox.layout import CHECKOUT
from tests.support import rbac
from tests.support.jobs import IMAGE

[FIRST_JOB] = rbac.documents("first-job.yaml")


def resource_of(manifest):
    return Resource(manifest["apiVersion"], re.sub("y$", "ie", manifest["kind"].lower()) + "s")


def needed(backend, **options):
    """The permissions that the product asks for, over all kinds and versions."""
    asked = set()
    for kind in FRAMEWORKS:
        params = {"image": IMAGE, "command": ["true"], "files": {"/a": {"text": "a"}}} | options
        spec = parse_job(kind, params, Path())
        for version in [each.version for each in candidates(spec)] if backend == "kubeflow" else [None]:
            plan = render(spec, Attempt(job_id=new_job_id()), Target(backend, "training", version))
            root, *children = map(resource_of, plan.manifests)
            asked |= {(verb, r.group, r.plural) for verb, r in needed_permissions(root, children)}
    return asked


@pytest.mark.parametrize("role", ["native", "kubeflow"])
def test_a_back_ends_role_is_exactly_what_its_jobs_need(role):
    optional = {("list", "", "limitranges"), ("list", "", "resourcequotas")}
    # Only under Kueue: after a node has died, and for a pause.
    optional |= {(verb, "kueue.x-k8s.io", "workloads") for verb in ("delete", "list", "patch")}
    if role == "kubeflow":
        # Only for the blocker of a node that has failed the job.
        optional |= {(verb, "batch", "jobs") for verb in ("create", "delete")}
    of_manifests = {
        (verb, group, "trainjobs")
        for verb, group, _ in rbac.permissions(role)
        if group.startswith("trainer.")
    }

    assert rbac.permissions(role) - optional - of_manifests == needed(role)


@pytest.mark.parametrize(
    ("role", "uses"),
    [
        ("tensorboard", [{"tensorboard": {"log_dir": "/logs"}}]),
        ("network-policy", [{"network_policy": True}]),
        ("gangs", [{"scheduling": {"gang": gang}} for gang in ("volcano", "scheduler-plugins")]),
    ],
)
def test_an_optional_role_is_exactly_what_its_parameter_adds(role, uses):
    backends = ["native"] if role == "gangs" else ["native", "kubeflow"]
    added = [needed(backend, **options) - needed(backend) for backend in backends for options in uses]

    assert rbac.permissions(role) == set().union(*added)


def selected(kube, selector):
    terms = [f"{key}={value}" for key, value in selector["matchLabels"].items()]
    terms += [term["key"] for term in selector["matchExpressions"] if term["operator"] == "Exists"]
    return kube.names("pods", ",".join(terms))


@pytest.fixture
def kubeconfig(kube, backend, tmp_path):
    return kube.write_kubeconfig(tmp_path / "kubeconfig", rbac.grant(kube, [backend, "network-policy"]))


def test_a_job_with_a_network_policy_runs_as_non_root_under_its_own_role_alone(backend, kube, run_job):
    if backend == "kubeflow" and kube.serves("mpijobs") == "v1":
        pytest.skip("Pod Security `restricted` refuses the init container of MPIJob v1's controller.")
    rbac.restrict(kube)
    pod = {
        "security_context": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "container_security_context": FIRST_JOB["pod"]["container_security_context"],
    }
    job = {"image": "airflow-mpi-nonroot:dev", "pod": pod, "network_policy": True, "clean_pod_policy": "None"}

    end = run_job(FIRST_JOB | job, backend)

    assert end.code == 0, end
    assert end.log.count("Hello, World!") == 2
    [policy] = kube.list("networkpolicies")
    [[peer]] = [rule["from"] for rule in policy["spec"]["ingress"]]
    assert policy["metadata"]["ownerReferences"][0]["name"] == end.value["name"]
    assert peer == {"podSelector": policy["spec"]["podSelector"]}
    assert peer["podSelector"]["matchLabels"] == {"airflow-mpi/job": end.value["name"]}
    assert selected(kube, peer["podSelector"]) == kube.names("pods")
    assert len(kube.names("pods")) == 3


def follow(kube, home, *, leaving_out):
    """Run the shell blocks of docs/cluster.md that need no Docker, in the test's namespace."""
    blocks = re.findall(r"```sh\n(.*?)```", (CHECKOUT / "docs/cluster.md").read_text(), re.DOTALL)
    # The administrator's steps come before the change of user.
    blocks.sort(key=lambda block: "export " in block or "airflow-mpi run" in block)
    script = "".join(block for block in blocks if "docker " not in block)
    for words in leaving_out:
        assert words in script
        script = script.replace(words, "")
    folders = (Path(sys.executable).parent, sandbox.KUBECTL.parent, os.environ["PATH"])
    own = {"HOME": str(home), "PATH": os.pathsep.join(map(str, folders))}
    own["KUBECONFIG"] = str(kube.write_kubeconfig(home / "admin"))
    result = subprocess.run(
        ["bash", "-ec", script.replace("training", kube.namespace)],
        cwd=CHECKOUT,
        env=os.environ | own,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "leaving_out", [[f" --image {IMAGE}"], pytest.param([], marks=pytest.mark.matrix)], ids=["short", "whole"]
)
def test_the_manual_leads_to_a_first_job(kube, tmp_path, leaving_out):
    rbac.restrict(kube)

    out = follow(kube, tmp_path, leaving_out=["kubectl create namespace training\n", *leaving_out])

    assert out.count("Hello, World!") == 2
    written = yaml.safe_load((tmp_path / f"{kube.namespace}.kubeconfig").read_text())
    assert [user["name"] for user in written["users"]] == [rbac.ACCOUNT]
    bound = [each["roleRef"]["name"] for each in kube.list("rolebindings") if len(each["subjects"]) == 3]
    assert bound == [f"airflow-mpi-{role}" for role in rbac.ROLES]


def test_the_helm_values_hold_a_connection_that_the_provider_reads(monkeypatch):
    from airflow_mpi_provider._airflow.compat.connection import stored_cluster_config

    [values] = rbac.documents("helm/values.yaml")
    for variable in values["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])

    config = stored_cluster_config("kubernetes_default")

    assert (config.in_cluster, config.namespace) == (True, "training")
