"""The proxy's faults are what they claim to be; tests that survive them would otherwise prove nothing."""

import json
from contextlib import closing

import httpx
import pytest

from sandbox.proxy import LOG, WATCH
from tests.support.kube import Kube, KubeError

pytestmark = pytest.mark.usefixtures("api_server")


@pytest.fixture
def client(proxy, namespace):
    with closing(Kube(proxy.kubeconfig, namespace)) as through_proxy:
        yield through_proxy


def watch(client, **options):
    return client.stream(
        f"/api/v1/namespaces/{client.namespace}/configmaps?watch=true&resourceVersion=0", **options
    )


def test_a_rule_applies_to_the_matching_requests_only(proxy, client):
    rule = proxy.answer(429, retry_after=3, method="POST", path="/configmaps", skip=1, times=1)
    client.add("ConfigMap", "first")
    client.add("Secret", "other")
    with pytest.raises(KubeError, match="429"):
        client.add("ConfigMap", "refused")
    client.add("ConfigMap", "last")
    assert client.names("configmaps") == ["first", "last"]
    assert (rule.hits, len(proxy.seen("POST", "/configmaps"))) == (1, 3)


def test_a_lost_reply_has_its_effect_and_a_reset_has_none(proxy, client, kube):
    with proxy.lose_reply(), pytest.raises(httpx.TransportError):
        client.add("ConfigMap", "made")
    with proxy.outage(), pytest.raises(httpx.TransportError):
        client.add("ConfigMap", "never")
    with proxy.hang(), pytest.raises(httpx.ReadTimeout):
        client.request("GET", "/version", timeout=0.3)
    assert client.names("configmaps") == kube.names("configmaps") == ["made"]


def test_a_watch_flows_and_is_cut_mid_line(proxy, client, kube):
    with watch(client) as response:
        chunks = response.iter_bytes()
        kube.add("ConfigMap", "whole")
        assert json.loads(next(chunks))["object"]["metadata"]["name"] == "whole"
        assert proxy.cut_streams(WATCH, mid_line=True) == 1
        kube.add("ConfigMap", "torn")
        assert not next(chunks).endswith(b"\n")
        with pytest.raises(httpx.TransportError):
            next(chunks)


def test_a_silent_watch_stays_open(proxy, client, kube):
    with watch(client, timeout=httpx.Timeout(60, read=2)) as response:
        assert proxy.silence_streams(WATCH) == 1
        kube.add("ConfigMap", "unheard")
        with pytest.raises(httpx.ReadTimeout):
            response.read()


def test_an_expired_watch_is_cut_and_its_successor_gets_410(proxy, client):
    with watch(client) as response, pytest.raises(httpx.TransportError):
        proxy.expire_watches("configmaps")
        response.read()
    assert client.list("configmaps") == []
    with watch(client) as response:
        assert json.loads(response.read())["object"]["code"] == 410


def test_only_the_accepted_tokens_pass(proxy, client):
    proxy.accept_tokens("new")
    with pytest.raises(KubeError, match="401"):
        client.list("pods")
    assert client.request("GET", "/api/v1/nodes", headers={"Authorization": "Bearer new"}).is_success


def test_a_scripted_log_honours_the_query(proxy, client):
    log = proxy.script_log("launcher-.*")
    log.write("rotated away", at=0)
    log.rotate()
    log.write("one", at=1.5)
    log.write("two", at=2.25, repeat=2)
    path = f"/api/v1/namespaces/{client.namespace}/pods/launcher-0/log"
    assert client.request("GET", path).text == "one\ntwo\ntwo\n"
    assert client.request("GET", f"{path}?tailLines=1&limitBytes=2").text == "tw"
    with client.stream(f"{path}?follow=true&timestamps=true&sinceTime=1970-01-01T00:00:02.9Z") as response:
        assert proxy.open_streams(LOG) >= 1
        log.write(b"\xff", at=3)
        log.close()
        assert response.read().splitlines() == [
            *[b"1970-01-01T00:00:02.250000000Z two"] * 2,
            b"1970-01-01T00:00:03.000000000Z \xff",
        ]
