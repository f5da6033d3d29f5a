"""What must hold as jobs, pods and submissions multiply. Speed is for `make bench` to judge."""

import asyncio
import gc
import json
from contextlib import aclosing
from itertools import pairwise

import pytest

from airflow_mpi_provider.agent.output.lines import BEGIN
from airflow_mpi_provider.job.backend_values import LogQuery
from airflow_mpi_provider.job.stored.status import State
from airflow_mpi_provider.job.stored.tracking import POSITIONS
from airflow_mpi_provider.kubernetes.backend.backend import KubernetesBackend
from airflow_mpi_provider.kubernetes.backend.observation import job_query
from airflow_mpi_provider.kubernetes.client.client import Client
from airflow_mpi_provider.kubernetes.client.credentials import ClusterConfig
from airflow_mpi_provider.kubernetes.client.resources import JOBS
from airflow_mpi_provider.kubernetes.client.watch import Watch
from airflow_mpi_provider.runner.logs.reader import JobLogs
from airflow_mpi_provider.runner.reporter import Reporter
from airflow_mpi_provider.runner.start import start
from airflow_mpi_provider.runner.supervise import supervise
from benchmarks import fleet
from benchmarks.scale import OBJECT_LIMIT
from benchmarks.testbed import for_each
from sandbox.proxy import LOG, WATCH, Proxy
from tests.support.kube import wait_for


def config(kubeconfig):
    return ClusterConfig(kube_config_path=str(kubeconfig))


@pytest.fixture
async def admin(server):
    client = Client(config(server.kubeconfig))
    yield client
    await client.close()


@pytest.fixture
def logs(proxy):
    return proxy.script_logs()


async def running_jobs(admin, namespace, count):
    return await for_each(range(count), lambda _: fleet.our_job(admin, namespace, workers=1))


async def requests_until_all_run(proxy, logs, admin, jobs):
    """Wait for the jobs as a triggerer does, and end them. Return the requests made before the first end."""
    running = asyncio.Queue()
    reporter = Reporter(publish=running.put, reader="1")

    async def wait(job):
        async with KubernetesBackend.open(config(proxy.kubeconfig), single_job=False) as backend:
            return await supervise(backend, job.ref, reporter)

    proxy.requests.clear()
    async with asyncio.TaskGroup() as group:
        waits = [group.create_task(wait(job)) for job in jobs]
        assert {(await running.get()).state for _ in jobs} == {State.RUNNING}
        while len(proxy.seen("GET", WATCH)) < 3:
            await asyncio.sleep(0.05)
        waiting = list(proxy.requests)
        for job in jobs:
            logs[job.launcher].write(*job.first_lines(), *job.last_lines())
        await fleet.end_evenly(admin, jobs, 0)
    assert [each.result().state for each in waits] == [State.SUCCEEDED] * len(jobs)
    return waiting


def non_watch_requests(requests):
    """Watches are renewed by the clock, so their number depends on the machine's speed."""
    return sorted((each.method, each.path) for each in requests if not each.matches("GET", WATCH))


async def test_requests_stay_flat_as_jobs_grow_and_an_end_costs_one(admin, proxy, logs, namespace):
    few = await requests_until_all_run(proxy, logs, admin, await running_jobs(admin, namespace, 2))
    many = await requests_until_all_run(proxy, logs, admin, await running_jobs(admin, namespace, 40))

    assert len(non_watch_requests(few)) == 3
    assert non_watch_requests(many) == non_watch_requests(few)
    assert len(proxy.seen("GET", LOG)) == 40
    assert len(non_watch_requests(proxy.requests)) == 3 + 40
    assert len(proxy.seen("GET", WATCH)) < 40


async def test_talkative_jobs_share_a_write_and_a_killed_triggerers_successor_repeats_nothing(
    admin, proxy, namespace
):
    log, jobs = proxy.script_log(), await running_jobs(admin, namespace, 20)

    async def follow_until(condition):
        lines = []

        async def wait(job):
            async with KubernetesBackend.open(config(proxy.kubeconfig), single_job=False) as backend:
                return await supervise(backend, job.ref, Reporter(output=lines.extend, reader="1"))

        waits = asyncio.gather(*map(wait, jobs))
        while not condition(lines):
            await asyncio.sleep(0.1)
        await asyncio.sleep(0.5)  # For the write's answer.
        # As if it had been killed, it saves nothing as it goes.
        with proxy.answer(403, method="PATCH"):
            writes = len(proxy.seen("PATCH"))
            waits.cancel()
            await asyncio.wait([waits])
            await asyncio.sleep(1.5)
        return lines, writes

    log.write(BEGIN, '::metric::{"loss": 1}', "first")
    lines, writes = await follow_until(lambda lines: len(lines) == 40 and proxy.seen("PATCH"))
    assert (lines.count("first"), writes) == (20, 1)

    log.write("second")
    lines, _ = await follow_until(lambda lines: lines.count("second") == 20)
    assert set(lines) == {"second"}


async def test_a_watch_holds_the_log_positions_apart_from_the_jobs_that_have_none(admin, kube):
    """Otherwise each trigger that starts would go through all jobs."""
    refs = [job.ref for job in await running_jobs(admin, kube.namespace, 4)]
    leads = {job["metadata"]["uid"]: job["metadata"]["name"] for job in kube.list("jobs")}
    listed, changed, cleared, _ = (leads[ref.uid] for ref in refs)

    def annotate(name, text):
        kube.patch("jobs", name, {"metadata": {"annotations": {POSITIONS: text}}})

    async def expect(*texts):
        await asyncio.to_thread(wait_for, lambda: sorted(watch.shared.values()) == [*texts], f"only {texts}")

    for name, text in {listed: "a", changed: "b", cleared: "c"}.items():
        annotate(name, text)
    watch = Watch(admin, job_query(refs[0], single_job=False))
    watch.listen("any", print)
    await expect("a", "b", "c")
    annotate(changed, "d")
    annotate(cleared, None)
    await expect("a", "d")
    await admin.delete(JOBS, kube.namespace, listed, refs[0].uid)
    await expect("d")
    assert watch.leave("any", print)


async def test_unrelated_pods_are_not_fetched(admin, proxy, logs, kube):
    kube.add("Pod", "unrelated", spec={"containers": [{"name": "web", "image": "web"}]})
    await requests_until_all_run(proxy, logs, admin, await running_jobs(admin, kube.namespace, 1))

    asked = proxy.seen("GET", r"/pods\?")
    assert any(each.matches("GET", WATCH) for each in asked)
    for request in asked:
        query = dict(pair.split("=", 1) for pair in request.path.partition("?")[2].split("&"))
        names = kube.names("pods", query.get("labelSelector", ""))
        assert len(names) == 2
        assert "unrelated" not in names


async def test_a_log_that_does_not_open_holds_up_no_other(admin, proxy, namespace):
    stuck, healthy = await running_jobs(admin, namespace, 2)
    proxy.script_log().write("hello")
    proxy.hang(path=f"{stuck.launcher}{LOG}")
    async with KubernetesBackend.open(config(proxy.kubeconfig), single_job=False) as backend:

        async def read(job, lead):
            async with aclosing(backend.log(job.ref, lead, LogQuery(follow=job is stuck))) as chunks:
                return b"".join([chunk async for chunk in chunks])

        stuck_lead, healthy_lead = [(await backend.read(job.ref)).lead for job in (stuck, healthy)]
        hanging = [asyncio.create_task(read(stuck, stuck_lead)) for _ in range(20)]
        await asyncio.sleep(0)
        assert (await read(healthy, healthy_lead)).endswith(b" hello\n")
        assert [task.cancel() for task in hanging] == [True] * 20
        await asyncio.wait(hanging)


async def test_a_followed_log_loses_nothing(admin, proxy, namespace):
    (job,) = await running_jobs(admin, namespace, 1)
    proxy.script_log().write("x" * 99, repeat=5000)
    async with KubernetesBackend.open(config(proxy.kubeconfig)) as backend:
        lead, lines = (await backend.read(job.ref)).lead, 0
        async with aclosing(backend.log(job.ref, lead, LogQuery(follow=True))) as chunks:
            while lines < 5000:
                lines += (await anext(chunks)).count(b"\n")
    assert lines == 5000


async def test_a_job_that_has_ended_is_freed_without_a_garbage_collection(admin, proxy, logs, namespace):
    jobs = await running_jobs(admin, namespace, 2)
    gc.disable()
    try:
        await requests_until_all_run(proxy, logs, admin, jobs)
        held = [
            each for each in gc.get_objects() if type(each) is JobLogs and each.ref.namespace == namespace
        ]
    finally:
        gc.enable()
    assert held == []


async def test_a_burst_of_submissions_waits_as_each_429_asks(server, kube, tmp_path):
    # A namespace each, so that a request's path tells whose it is.
    namespaces = [f"{kube.namespace}-{number:02}" for number in range(20)]
    with Proxy(server.kubeconfig, tmp_path) as proxy:
        for namespace in namespaces:
            server.add("Namespace", namespace)
            proxy.answer(429, retry_after=1, method="POST", path=f"/{namespace}/", times=2)

        async def submit(namespace):
            spec = fleet.job_spec(1, namespace=namespace, backend="native")
            async with KubernetesBackend.open(config(proxy.kubeconfig), single_job=False) as backend:
                return (await start(backend, spec, fleet.new_attempt(), Reporter()))[0]

        refs = await asyncio.gather(*map(submit, namespaces))

    for ref in refs:
        tries = proxy.seen("POST", f"/{ref.namespace}/")[:3]
        assert all(later.at - earlier.at >= 1 for earlier, later in pairwise(tries))
        assert server.within(ref.namespace).names("jobs", "airflow-mpi/kind") == [ref.name]


def test_a_job_of_10001_pods_is_refused_before_any_request(run_job, proxy):
    finished = run_job({"command": ["true"], "workers": 10_000})

    assert finished.code == 2
    assert "10,001 pods, and the limit is 10,000" in finished.log
    assert proxy.requests == []


@pytest.mark.parametrize("workers", [1000, 9999])
@pytest.mark.parametrize("chosen", ["native", "kubeflow"])
async def test_the_server_accepts_a_very_wide_job(kubeconfig, kube, chosen, workers):
    spec = fleet.job_spec(workers, backend=chosen, name="a-prefix-of-full-size")
    async with KubernetesBackend.open(config(kubeconfig)) as backend:
        ref, plan = await start(backend, spec, fleet.new_attempt(), Reporter())

    assert max(len(json.dumps(manifest)) for manifest in plan.manifests) < OBJECT_LIMIT
    assert kube.get("jobs" if chosen == "native" else "mpijobs", ref.name)
