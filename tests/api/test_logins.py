"""Exec plugins, certificates, proxies and impersonation, against a real API server."""

import asyncio
import json
import os
import socket
import ssl
import sys
from base64 import b64encode
from contextlib import closing, suppress

import psutil
import pytest
import yaml
from aiohttp import web

from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.kubernetes.client import exec_plugin
from airflow_mpi_provider.kubernetes.client.client import Client
from airflow_mpi_provider.kubernetes.client.credentials import ClusterConfig, log_in
from airflow_mpi_provider.kubernetes.client.resources import Resource
from sandbox.credentials import Credentials
from tests.support.kube import wait_for

VERSION = "client.authentication.k8s.io/v1"


@pytest.fixture
def configure(kubeconfig):
    """``configure(user, **cluster)`` is the admin's kubeconfig with another user or further settings."""

    def changed(user=None, **cluster):
        document = yaml.safe_load(kubeconfig.read_text())
        document["users"][0]["user"] = user or document["users"][0]["user"]
        document["clusters"][0]["cluster"] |= cluster
        return ClusterConfig(kube_config=yaml.safe_dump(document))

    return changed


@pytest.fixture
def token(kubeconfig):
    return yaml.safe_load(kubeconfig.read_text())["users"][0]["user"]["token"]


@pytest.fixture
def plugin(tmp_path):
    """``plugin(*statuses)`` is a user whose plugin prints these in turn, then the last. None fails."""
    script = tmp_path / "plugin.py"
    script.write_text(
        "import json, pathlib, sys\n"
        "left = pathlib.Path(sys.argv[1]); status, *rest = json.loads(left.read_text())\n"
        "left.write_text(json.dumps(rest or [status]))\n"
        "if status is None: sys.exit(f'no session for {sys.argv[2]}')\n"
        f"print(json.dumps({{'apiVersion': '{VERSION}', 'kind': 'ExecCredential', 'status': status}}))\n"
    )

    def user(*statuses):
        (tmp_path / "left").write_text(json.dumps(statuses))
        arguments = [str(script), str(tmp_path / "left"), "secret-marker"]
        return {"exec": {"apiVersion": VERSION, "command": sys.executable, "args": arguments}}

    return user


@pytest.fixture
async def connect():
    clients = []
    yield lambda config: clients.append(Client(config)) or clients[-1]
    for client in clients:
        await client.close()


async def who(client):
    api = "authentication.k8s.io/v1"
    review = await client.create(
        Resource(api, "selfsubjectreviews"), {"apiVersion": api, "kind": "SelfSubjectReview"}
    )
    return review["status"]["userInfo"]


async def test_a_plugin_that_fails_once_is_run_again(connect, configure, plugin, token, namespace):
    client = connect(configure(plugin(None, {"token": token})))
    assert (await client.credentials()).namespace == namespace
    assert (await who(client))["username"] == "admin"


async def test_being_taken_for_anonymous_leads_to_a_new_login(connect, configure, token, tmp_path):
    (tmp_path / "token").write_text("")
    client = connect(configure({"tokenFile": str(tmp_path / "token")}))
    assert (await client.credentials()).headers == ()
    (tmp_path / "token").write_text(token)
    assert (await who(client))["username"] == "admin"


def test_a_failing_plugin_is_quoted_without_its_arguments(configure, plugin):
    with pytest.raises(ClusterError, match=r"exited with 1. no session for \*\*\*$"):
        log_in(configure(plugin(None)))
    with pytest.raises(ClusterError, match="printed no ExecCredential"):
        log_in(configure(plugin({})))


async def test_a_plugin_that_is_not_installed_is_named(connect, configure):
    user = {"exec": {"apiVersion": VERSION, "command": "absent-auth-plugin", "installHint": "Ask\nIT."}}
    with pytest.raises(ClusterError, match=r"absent-auth-plugin is not installed.* Ask IT\."):
        await who(connect(configure(user)))


def test_a_plugin_that_hangs_is_ended_with_its_children(configure, monkeypatch, tmp_path):
    monkeypatch.setattr(exec_plugin, "TIMEOUT", 2)
    arguments = ["-c", 'sleep 600 & echo $! > "$0"; wait', str(tmp_path / "pid")]
    with pytest.raises(ClusterError, match="sh gave no answer within 2 s"):
        log_in(configure({"exec": {"apiVersion": VERSION, "command": "sh", "args": arguments}}))

    def ended():
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(int((tmp_path / "pid").read_text())).status() == psutil.STATUS_ZOMBIE
        return True

    wait_for(ended, "the plugin's child to end")


async def test_an_expired_credential_is_renewed_though_the_server_takes_it(
    connect, configure, plugin, token, kube
):
    expired = {"token": token, "expirationTimestamp": "2020-01-01T00:00:00Z"}
    client = connect(configure(plugin(expired, {"token": kube.token("default")})))
    assert (await who(client))["username"] == "admin"
    while (user := (await who(client))["username"]) == "admin":
        await asyncio.sleep(0.1)
    assert user.endswith(":default")


async def test_a_certificate_refused_in_the_handshake_is_renewed(connect, configure, plugin, tmp_path):
    """An API server answers 401 instead, so a load balancer that checks certificates is played here."""
    stale, fresh = Credentials(tmp_path / "stale"), Credentials(tmp_path / "fresh")
    for each in (stale, fresh):
        each.create(["127.0.0.1"])
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=fresh.ca_file)
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_cert_chain(fresh.certificate_file, fresh.key_file)

    async def answer(_):
        return web.json_response({"major": "1"})

    runner, listener = web.ServerRunner(web.Server(answer)), socket.create_server(("127.0.0.1", 0))
    await runner.setup()
    await web.SockSite(runner, listener, ssl_context=tls).start()
    issued = [
        {
            "clientCertificateData": each.certificate_file.read_text(),
            "clientKeyData": each.key_file.read_text(),
        }
        for each in (stale, fresh)
    ]
    cluster = {
        "server": f"https://127.0.0.1:{listener.getsockname()[1]}",
        "certificate-authority-data": b64encode(fresh.ca_file.read_bytes()).decode(),
    }
    client = connect(configure(plugin(*issued), **cluster))
    try:
        assert await client.request("GET", "/version", "read its version") == {"major": "1"}
    finally:
        await client.close()
        await runner.cleanup()


async def test_as_impersonates(connect, configure, token):
    user = {"token": token, "as": "ada", "as-uid": "7", "as-groups": ["a", "b"]}
    assert await who(connect(configure(user | {"as-user-extra": {"example.org/team": ["x", "y"]}}))) == {
        "username": "ada",
        "uid": "7",
        "groups": ["a", "b", "system:authenticated"],
        "extra": {"example.org/team": ["x", "y"]},
    }


@pytest.fixture
def no_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize("way", ["HTTPS_PROXY", "proxy-url", "NO_PROXY"])
async def test_an_http_proxy_needs_no_scheme(connect, configure, monkeypatch, no_proxy_variables, way):
    tunnels = []

    async def copy(reader, writer):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)

    async def tunnel(reader, writer):
        tunnels.append((await reader.readuntil(b"\r\n\r\n")).split()[1])
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", int(tunnels[-1].split(b":")[1]))
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    with closing(await asyncio.start_server(tunnel, "127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        if way != "proxy-url":
            monkeypatch.setenv("HTTPS_PROXY", address)
        if way == "NO_PROXY":
            monkeypatch.setenv("NO_PROXY", "example.org,127.0.0.0/8")
        client = connect(configure(**({way: address} if way == "proxy-url" else {})))
        assert (await who(client))["username"] == "admin"
    assert len(tunnels) == (way != "NO_PROXY")


def test_a_socks_proxy_is_refused_by_name(configure, no_proxy_variables):
    with pytest.raises(ClusterError, match="its proxy-url names a socks5 proxy") as raised:
        log_in(configure(**{"proxy-url": "socks5://me:marker@proxy.invalid:1080"}))
    assert "marker" not in str(raised.value)
