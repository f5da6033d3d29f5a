"""A job keeps running through temporary failures, and a lasting refusal is one clear message."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from airflow_mpi_provider import exceptions
from airflow_mpi_provider.agent.output.lines import BEGIN
from airflow_mpi_provider.kubernetes.client import credentials, retries, watch
from sandbox.proxy import WATCH
from tests.support import rbac
from tests.support.kube import wait_for
from tests.support.matrix import usually
from tests.support.stage import Stage


@pytest.fixture(autouse=True)
def log(proxy):
    return proxy.script_log()


def running(runner, kube, log, where="native"):
    stage = Stage(kube, runner.start(backend=where)).run()
    log.write(BEGIN, "before")
    return stage, runner.supervise(stage.ref).wait_for("before")


def finish(stage, log):
    log.write("after", "::result::7")
    log.close()
    stage.finish()


def assert_nothing_was_missed(watching):
    outcome = watching.result()
    assert (outcome.state, outcome.result) == ("Succeeded", 7)
    assert watching.lines == ["before", "after", "Result: 7"]


@pytest.mark.parametrize("where", usually(["native"], ["native", "kubeflow"]))
@pytest.mark.parametrize("status", [403, 429, 500, 503, "reset", 410])
def test_a_job_that_ends_during_a_short_outage_is_not_missed(runner, kube, proxy, log, where, status):
    stage, watching = running(runner, kube, log, where)
    if status == 410:
        proxy.silence_streams()
        finish(stage, log)
        rule = proxy.expire_watches(times=3)
    else:
        rule = proxy.reset() if status == "reset" else proxy.answer(status, retry_after=1)
        proxy.cut_streams()
        finish(stage, log)
        wait_for(lambda: rule.hits >= 4)
        rule.cancel()
    assert_nothing_was_missed(watching)
    assert rule.hits


def test_a_minute_of_outage_is_reported_and_survived(runner, kube, proxy, log):
    stage, watching = running(runner, kube, log)
    proxy.outage(60)
    finish(stage, log)
    assert_nothing_was_missed(watching)
    assert "Cannot reach the cluster" in watching.warned[0]


def test_a_silent_connection_is_noticed_and_reopened(runner, kube, proxy, log, monkeypatch):
    monkeypatch.setattr(watch, "WATCH_SECONDS", 3)
    stage, watching = running(runner, kube, log)
    wait_for(lambda: proxy.silence_streams(WATCH) == 3)
    proxy.silence_streams()
    finish(stage, log)
    assert_nothing_was_missed(watching)


def test_a_request_that_keeps_failing_says_so_once(runner, proxy, caplog, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_CONTACT_SECONDS", 0)
    proxy.answer(503, method="POST", path="/jobs", times=3)
    runner.start()
    assert caplog.text.count("answered 503 when asked to create jobs.batch") == 1


def test_a_submission_waits_as_long_as_429_asks(runner, proxy):
    proxy.answer(429, retry_after=2, method="POST", path="/jobs", times=1)
    runner.start()
    refused, repeated = proxy.seen("POST", "/jobs")[:2]
    assert repeated.at - refused.at >= 2


@pytest.mark.parametrize("source", ["file", "exec plugin"])
def test_a_token_that_expires_mid_job_is_refreshed(runner, kube, proxy, log, tmp_path, source):
    token = tmp_path / "token"

    def issue(text):
        credential = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential"}
        token.write_text(text if source == "file" else json.dumps(credential | {"status": {"token": text}}))
        proxy.accept_tokens(text)

    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": sys.executable}
    plugin["args"] = ["-c", f"print(open({str(token)!r}).read())"]
    user = {"tokenFile": str(token)} if source == "file" else {"exec": plugin}
    runner.kubeconfig = proxy.write_kubeconfig(tmp_path / "expiring", user)
    issue("first-marker")
    stage, watching = running(runner, kube, log)
    issue("second-marker")
    proxy.cut_streams()
    finish(stage, log)
    assert_nothing_was_missed(watching)
    assert proxy.requests[-1].token.endswith("second-marker")
    assert "marker" not in watching.log


def test_logins_at_the_same_moment_do_not_disturb_each_other(kubeconfig):
    config = credentials.ClusterConfig(kube_config_path=str(kubeconfig))
    with ThreadPoolExecutor(8) as threads:
        assert len({login.host for login in threads.map(credentials.log_in, [config] * 80)}) == 1


def test_a_refused_token_is_one_message_without_the_token(runner, proxy, tmp_path):
    runner.kubeconfig = proxy.write_kubeconfig(tmp_path / "stale", {"token": "stale-marker"})
    proxy.accept_tokens("another")
    with pytest.raises(exceptions.ClusterError, match="does not accept the credentials") as raised:
        runner.start()
    assert "marker" not in str(raised.value)


def test_a_missing_permission_is_named_before_anything_is_created(runner, kube, tmp_path):
    token = rbac.grant(kube)
    runner.kubeconfig = kube.write_kubeconfig(tmp_path / "limited", token)
    for name in kube.names("roles"):
        rules = kube.get("roles", name)["rules"]
        for rule in rules:
            rule["resources"] = [each.replace("secrets", "limitranges") for each in rule["resources"]]
        kube.patch("roles", name, {"rules": rules})

    def allowed(verb):
        attributes = {"namespace": kube.namespace, "verb": verb, "resource": "secrets"}
        return kube.request(
            "POST",
            "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews",
            json={"spec": {"resourceAttributes": attributes}},
            headers={"Authorization": f"Bearer {token}"},
        ).json()["status"]["allowed"]

    wait_for(lambda: not allowed("create") and not allowed("get"), "the changed roles to take effect")
    with pytest.raises(
        exceptions.ClusterError, match=f"Not allowed to create, get secrets in namespace {kube.namespace}"
    ):
        runner.start()
    assert kube.list("jobs") == []


def test_an_unreachable_cluster_is_one_message_and_exit_code_3(cli, job_file, proxy):
    proxy.outage()
    finished = cli("run", job_file({"command": "true"}))
    assert finished.code == 3
    assert finished.log.startswith(f"Cannot reach the cluster at {proxy.url}")
    assert len(finished.log.splitlines()) == 1


def test_a_kind_that_cannot_be_listed_has_no_jobs_only_if_it_has_been_uninstalled(runner, proxy):
    ref = runner.start()

    async def find_through_404s(backend, _):
        find = partial(backend.find, runner.attempt.job_id, None)
        await find()
        proxy.answer(404, method="GET", path="/mpijobs")
        with pytest.raises(exceptions.ClusterError, match="404"):
            await find()
        proxy.answer(404, method="GET", path="kubeflow.org")
        return await find()

    assert runner.call(find_through_404s).result() == [ref]
