"""`airflow-mpi doctor` tells a cluster that works from one that does not, and leaves nothing behind."""

import pytest

from airflow_mpi_provider.kubernetes.states import pending
from tests.support import rbac
from tests.support.crds import RESOURCES
from tests.support.jobs import IMAGE


def problems(end):
    return [line.removeprefix("PROBLEM ") for line in end.out.splitlines() if line.startswith("PROBLEM")]


def jobs(kube):
    plurals = ["jobs", *(kind.plural for kind in RESOURCES.values() if kube.serves(kind.plural))]
    return [name for plural in plurals for name in kube.names(plural)]


def test_a_sound_cluster_and_image_pass(cli, kube, controllers):
    end = cli("doctor", "--image", IMAGE)

    assert (end.code, problems(end)) == (0, [])
    assert f"the namespace is {kube.namespace}" in end.out
    assert "ran a rank on each of 2 workers" in end.out
    for kind in controllers:
        assert f"A controller for {RESOURCES[kind].kind} is running." in end.out
    kube.wait_for(lambda: not jobs(kube) and not kube.pods(), "the trial jobs to go")


def test_an_image_that_can_run_no_job_fails_with_the_reason(cli, kube):
    end = cli("doctor", "--backend", "native", "--image", "airflow-mpi-pause:dev")

    [problem] = problems(end)
    assert end.code == 1
    assert "could not run a job" in problem
    kube.wait_for(lambda: not jobs(kube), "the trial job to go")


@pytest.mark.matrix
def test_an_image_without_mpi_is_tried_for_pytorch_under_the_namespaces_quota(cli, kube):
    kube.add("ResourceQuota", "policy", spec={"hard": {"limits.memory": "1Ti"}})
    kube.wait_for(lambda: kube.get("resourcequotas", "policy")["status"].get("used"))

    end = cli("doctor", "--backend", "native", "--image", "airflow-mpi-torch:dev")

    assert end.code == 0
    for text in ("refuses pods without limits.memory", "kind='pytorch'", "resources_per_worker="):
        assert text in end.out


def test_kubernetes_before_1_29_is_refused(api_server, cli, proxy, run_job):
    proxy.reply({"gitVersion": "v1.28.9-eks-1"}, path="^/version")

    assert "jobs need 1.29" in problems(cli("doctor", "--backend", "native"))[0]
    assert "jobs need 1.29" in run_job({"command": "true"}).log
    assert not proxy.seen("POST", "/jobs")


@pytest.mark.matrix
def test_the_parameters_that_an_image_needs_here_are_found(cli, kube):
    rbac.restrict(kube)

    end = cli("doctor", "--backend", "native", "--image", "airflow-mpi-mpich:dev")

    assert end.code == 0
    assert "mpi_implementation='MPICH'" in end.out
    assert "'runAsUser': 1000" in end.out


def test_each_missing_permission_is_named(api_server, cli, kube, route):
    kube.write_kubeconfig(route, rbac.grant(kube, ["native"]))
    assert cli("doctor", "--backend", "native").code == 0

    end = cli("doctor", "--image", IMAGE)

    assert end.code == 1
    assert set(problems(end)) == {
        f"Missing permissions for {kind.kind}: "
        f"create, get, list, watch, patch, delete {kind.plural}.kubeflow.org."
        for kind in RESOURCES.values()
    }
    assert "`tensorboard` also need to create, get deployments.apps" in end.out
    assert "was not tried" in end.out


def test_a_definition_without_a_controller_is_a_problem(api_server, cli, kube, monkeypatch):
    monkeypatch.setattr(pending, "CONTROLLER_SILENCE", 1.0)

    end = cli("doctor")

    assert end.code == 1
    assert sorted(problems(end)) == sorted(
        f"No controller gave a status to a trial {kind.kind} in 1 s." for kind in RESOURCES.values()
    )
    assert not jobs(kube)


def test_kubeflow_is_missed_only_when_asked_for(api_server_without_crds, cli):
    assert cli("doctor").code == 0

    end = cli("doctor", "--backend", "kubeflow")

    assert end.code == 1
    assert "Not served: MPIJob, ChainerJob, MXJob" in problems(end)[0]


def test_bad_input_and_a_lost_cluster_have_their_own_exit_codes(api_server, cli, proxy):
    assert cli("doctor", "--namespace", "Not/A/Name").code == 2
    assert cli("doctor", "--image", "").code == 2
    assert not proxy.seen("GET", "/")

    with proxy.outage():
        end = cli("doctor")

    assert end.code == 3
    assert "Cannot reach the cluster" in end.log
