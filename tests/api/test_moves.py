"""A move from one real API server to another. Neither has controllers, so no job there ever gets pods."""

import asyncio
from contextlib import suppress
from pathlib import Path

import pytest

from airflow_mpi_provider.exceptions import ClusterError, InvalidJobError
from airflow_mpi_provider.job.stored.tracking import Attempt, new_job_id
from airflow_mpi_provider.kubernetes.client.credentials import ClusterConfig
from airflow_mpi_provider.runner.connect import Backends
from airflow_mpi_provider.runner.moves import Moves, first_whereabouts
from airflow_mpi_provider.runner.parsing.parse import parse_task
from airflow_mpi_provider.runner.reporter import Reporter
from sandbox.proxy import Proxy
from tests.support.jobs import IMAGE
from tests.support.matrix import usually
from tests.support.servers import fresh_namespace

WRITES = ("POST", "PATCH", "DELETE")


class Task:
    """A task instance. Each `try_once` has only what the earlier ones have stored."""

    def __init__(self, clusters, **params):
        job = {"image": IMAGE, "command": "true", "backend": "native", "time_limits": {"capacity": 0.1}}
        job |= {"kubernetes_conn_id": "a", "alternatives": [{"kubernetes_conn_id": "b"}]}
        self.alternatives = parse_task("mpi", job | params, Path()).alternatives
        self.whereabouts = first_whereabouts(self.alternatives)
        self.clusters = clusters
        self.job_id = new_job_id()
        self.said = []

    def try_once(self, until):
        """The try dies as soon as ``until()`` holds."""

        async def work():
            configs = {name: each.config for name, each in self.clusters.items()}
            async with Backends(configs) as self._backends:
                reporter = Reporter(self.said.append, self.said.append)
                moves = Moves(
                    self.alternatives, self.whereabouts, Attempt(job_id=self.job_id), self, reporter
                )
                running = asyncio.ensure_future(moves.run(wait=True))
                while not running.done() and not until():
                    await asyncio.sleep(0.01)
                running.cancel()
                with suppress(asyncio.CancelledError):
                    await running

        self.is_in_b = False
        asyncio.run(work())

    def jobs(self):
        """The clusters that have a job of this task, once for each job."""
        selector = f"airflow-mpi/kind,airflow-mpi/job-id={self.job_id}"
        return [name for name, each in self.clusters.items() for _ in each.kube.names("jobs", selector)]

    async def backend(self, alternative, *, may_have_job):
        return await self._backends.of(alternative)

    async def store(self, whereabouts):
        self.whereabouts = type(whereabouts).model_validate_json(whereabouts.model_dump_json())

    async def with_folders(self, attempt, alternative, *, is_restart):
        return attempt

    def started(self, alternative, plan):
        self.is_in_b = alternative.kubernetes_conn_id == "b"

    def ended(self, outcome):
        pass


class Cluster:
    def __init__(self, kube, proxy):
        self.kube, self.proxy = kube, proxy
        self.config = ClusterConfig(kube_config_path=str(proxy.kubeconfig), namespace=kube.namespace)


@pytest.fixture
def clusters(api_server, api_server_without_crds, tmp_path):
    with (
        fresh_namespace(api_server, "a") as first,
        fresh_namespace(api_server_without_crds, "b") as second,
        Proxy(first.write_kubeconfig(tmp_path / "a"), tmp_path / "to-a") as to_first,
        Proxy(second.write_kubeconfig(tmp_path / "b"), tmp_path / "to-b") as to_second,
    ):
        yield {"a": Cluster(first, to_first), "b": Cluster(second, to_second)}


@pytest.mark.parametrize("fault", usually(["lose_reply"], ["lose_reply", "hang"]))
@pytest.mark.parametrize("name", usually(["b"], ["a", "b"]))
def test_a_try_that_dies_at_any_write_leaves_one_job_which_the_next_try_finds(clusters, name, fault):
    proxy = clusters[name].proxy
    deaths = 0
    for method in WRITES:
        for skip in range(20):
            task = Task(clusters)
            with getattr(proxy, fault)(method=method, path="/namespaces/", skip=skip, times=1) as rule:
                with suppress(ClusterError):
                    task.try_once(until=lambda rule=rule, task=task: not rule.active or task.is_in_b)
                if rule.active:
                    break
            deaths += 1
            stored = task.alternatives[task.whereabouts.alternative].kubernetes_conn_id
            assert task.jobs() in ([], [stored] * task.whereabouts.may_exist), (method, skip)

            task.try_once(until=lambda task=task: task.is_in_b)

            assert task.jobs() == ["b"], (method, skip, task.said)
    assert deaths >= 6


def test_a_cluster_that_never_had_the_job_is_passed_over(clusters):
    task = Task(clusters)

    with clusters["a"].proxy.outage():
        task.try_once(until=lambda: task.is_in_b)
        task.try_once(until=lambda: task.is_in_b)

    assert task.jobs() == ["b"]
    assert "With the task's own parameters, the cluster cannot be used" in task.whereabouts.moves[0]
    assert any("adopting it" in line for line in task.said)


def test_a_cluster_that_may_have_the_job_is_not(clusters):
    task = Task(clusters, time_limits={"capacity": 600})
    task.try_once(until=lambda: any("Starting" in line for line in task.said))

    with clusters["a"].proxy.outage(), pytest.raises(ClusterError):
        task.try_once(until=lambda: task.is_in_b)

    assert task.jobs() == ["a"]


def test_an_unreachable_last_alternative_fails_the_try_and_the_next_begins_anew(clusters):
    task = Task(clusters)

    with clusters["b"].proxy.outage(), pytest.raises(ClusterError, match=r"last alternative.*it waited for"):
        task.try_once(until=bool)

    assert any("the cluster of alternative 1 cannot be used" in line for line in task.said)
    assert (task.jobs(), task.whereabouts) == ([], first_whereabouts(task.alternatives))


def test_what_only_the_other_server_can_refuse_is_found_before_anything_is_created(clusters):
    template = {"spec": {"dnsPolicy": "Sometimes"}}
    task = Task(clusters, alternatives=[{"kubernetes_conn_id": "b", "pod": {"template": template}}])

    with pytest.raises(InvalidJobError, match=r"alternatives\[0\]: .*dnsPolicy"):
        task.try_once(until=bool)

    assert clusters["a"].kube.names("jobs") == clusters["b"].kube.names("jobs") == []
