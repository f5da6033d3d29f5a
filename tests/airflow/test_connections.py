"""Every way of logging in that Airflow's ``kubernetes`` connection offers, against a real API server."""

import json
import sys
from base64 import b64decode
from contextlib import closing
from urllib.parse import urlsplit

import pytest
import yaml

from airflow_mpi_provider import TrainingJobHook
from airflow_mpi_provider.exceptions import ClusterError
from sandbox.apiserver import bare_api_server
from sandbox.credentials import Credentials
from tests.support.jobs import IMAGE
from tests.support.kube import Kube


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    credentials = Credentials(tmp_path_factory.mktemp("client") / "pki")
    credentials.create([])
    return credentials


@pytest.fixture(scope="module")
def server(tmp_path_factory, certificates):
    """An API server that also knows the holder of ``certificates``."""
    flags = [f"--client-ca-file={certificates.ca_file}"]
    with (
        bare_api_server(tmp_path_factory.mktemp("api-server"), flags) as running,
        closing(Kube(running.kubeconfig)) as admin,
    ):
        role, user = {"kind": "ClusterRole", "name": "cluster-admin"}, {"kind": "User", "name": "sandbox"}
        admin.add("ClusterRoleBinding", "holder", roleRef=role, subjects=[user])
        yield admin


@pytest.fixture
def config(kubeconfig):
    return yaml.safe_load(kubeconfig.read_text())


@pytest.fixture
def submit(monkeypatch):
    """``submit(**extras)`` submits a job through a connection, and returns the namespace that it went to."""

    def through(**extra):
        monkeypatch.setenv("AIRFLOW_CONN_OURS", json.dumps({"conn_type": "kubernetes", "extra": extra}))
        return TrainingJobHook("ours").submit(image=IMAGE, command="true")["namespace"]

    return through


def with_user(config, user):
    return yaml.safe_dump(config | {"users": [config["users"][0] | {"user": user}]})


def test_a_kubeconfig_by_path_as_text_as_json_or_under_its_old_prefixed_name(
    submit, kube, kubeconfig, config
):
    ways = [
        {"kube_config_path": str(kubeconfig)},
        {"kube_config": kubeconfig.read_text()},
        {"kube_config": config},
        {"extra__kubernetes__kube_config_path": str(kubeconfig)},
        # As Airflow's connection form stores it.
        {"kube_config_path": str(kubeconfig), "in_cluster": False, "kube_config": "", "namespace": ""},
        {"kube_config_path": str(kubeconfig), "in_cluster": "false", "disable_tcp_keepalive": True},
    ]

    assert [submit(**way) for way in ways] == [kube.namespace] * len(ways)
    assert len(kube.list("jobs", "airflow-mpi/kind")) == len(ways)


def test_an_empty_connection_and_a_missing_default_one_use_the_default_kubeconfig(
    submit, namespace, kubeconfig, monkeypatch, airflow_database
):
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig))

    assert submit() == namespace
    assert [job["namespace"] for job in TrainingJobHook().list()] == [namespace]


def test_the_connection_chooses_the_context_and_the_namespace(submit, namespace, config):
    right = config["contexts"][0]
    config["contexts"].append({"name": "other", "context": right["context"] | {"namespace": "default"}})
    config["current-context"] = "other"

    assert submit(kube_config=config) == "default"
    assert submit(kube_config=config, cluster_context=right["name"]) == namespace
    assert submit(kube_config=config, namespace=namespace) == namespace
    with pytest.raises(ClusterError, match="no context 'absent'"):
        submit(kube_config=config, cluster_context="absent")


def test_a_client_certificate_a_token_file_and_an_exec_plugin(
    submit, namespace, config, certificates, tmp_path
):
    token = config["users"][0]["user"]["token"]
    (tmp_path / "token").write_text(f"{token}\n")
    version = "client.authentication.k8s.io/v1"
    answer = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}})
    users = [
        {"client-certificate": str(certificates.certificate_file), "client-key": str(certificates.key_file)},
        {"tokenFile": str(tmp_path / "token")},
        {"exec": {"apiVersion": version, "command": sys.executable, "args": ["-c", f"print({answer!r})"]}},
    ]

    assert [submit(kube_config=with_user(config, user)) for user in users] == [namespace] * len(users)


def test_in_cluster_asked_for_or_found(submit, namespace, config, tmp_path, monkeypatch):
    with pytest.raises(ClusterError, match="this is no pod"):
        submit(in_cluster=True)

    # What a pod has under /var/run/secrets, which is not this test's to write.
    cluster = config["clusters"][0]["cluster"]
    (tmp_path / "token").write_text(config["users"][0]["user"]["token"])
    (tmp_path / "ca.crt").write_bytes(b64decode(cluster["certificate-authority-data"]))
    (tmp_path / "namespace").write_text(namespace)
    monkeypatch.setattr("kubernetes.config.incluster_config.SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr("kubernetes.config.incluster_config.SERVICE_CERT_FILENAME", str(tmp_path / "ca.crt"))
    monkeypatch.setattr(
        "airflow_mpi_provider.kubernetes.client.credentials._OWN_NAMESPACE", tmp_path / "namespace"
    )
    address = urlsplit(cluster["server"])
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", address.hostname)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(address.port))

    assert submit(in_cluster=True) == submit() == namespace


def test_disable_verify_ssl_holds_for_its_own_connection_only(submit, namespace, config):
    del config["clusters"][0]["cluster"]["certificate-authority-data"]

    assert submit(kube_config=config, disable_verify_ssl=True) == namespace
    with pytest.raises(ClusterError, match="certificate"):
        submit(kube_config=config)


def test_a_connection_that_cannot_work_is_one_clear_message_without_its_secrets(submit, config, kubeconfig):
    cases = [
        ({"in_cluster": True, "kube_config_path": str(kubeconfig)}, "both in_cluster and kube_config_path"),
        ({"kube_config_path": f"{kubeconfig}.absent"}, "there is no kubeconfig at"),
        ({"kube_config": "token: [marker-in-config"}, "not a usable Kubernetes configuration"),
        ({"kube_config": with_user(config, {"token": "marker-in-config"})}, "connection 'ours'"),
    ]
    for extra, message in cases:
        with pytest.raises(ClusterError, match=message) as caught:
            submit(**extra)
        assert "marker-in-config" not in str(caught.value)
        assert caught.value.__cause__ is None
