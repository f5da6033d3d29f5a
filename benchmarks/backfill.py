"""One real ``airflow backfill``, through scheduler and triggerer, on the sandbox's real pods."""

import asyncio
import json
import shutil
import time
from collections import Counter
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import sandbox
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.client.resources import JOBS, PODS, Resource
from benchmarks.testbed import NAMESPACES, Settings, Testbed, existing_testbed, note
from sandbox.airflow import Airflow
from sandbox.airflow_api import FINISHED, Run, poll
from tests.support.postgres import postgres

_DAG = "backfill"
_FIRST_DAY = date(2025, 1, 1)
_AT_ONCE = 20
_SECONDS_PER_RUN = 60
_RESOURCES = (JOBS, PODS, *(Resource("v1", plural) for plural in ("services", "secrets", "configmaps")))


async def run(settings: Settings) -> bool:
    """Print what happened, and return whether all was in order."""
    if not sandbox.is_running():
        raise SystemExit("The backfill runs on real pods. Start the sandbox with `make sandbox`.")
    days = [str(_FIRST_DAY + timedelta(days=number)) for number in range(settings.size(100))]
    async with existing_testbed(settings, sandbox.KUBECONFIG) as testbed:
        namespace = await testbed.namespace("bench-backfill")
        try:
            with testbed.proxy() as proxy:
                connection = {"kube_config_path": str(proxy.kubeconfig), "namespace": namespace}
                with postgres(settings.folder / "postgres") as database:
                    runs, seconds = await asyncio.to_thread(_backfill, settings, database, connection, days)
                created = len(proxy.seen("POST", "/services"))
            left = await _left_behind(testbed, namespace)
        finally:
            await testbed.admin.call("DELETE", NAMESPACES, None, namespace)
    counts = {
        "runs, one for each day": len({each["day"] for each in runs} & set(days)),
        "succeeded at their first try": sum(each["succeeded"] for each in runs),
        "were deferred, and have their job's output in their log": sum(each["deferred"] for each in runs),
        "different jobs": len({each["job"] for each in runs} - {None}),
        "jobs submitted in all": created,
        "jobs printed their own run's day": sum(each["result"] == each["day"] for each in runs),
    }
    print(f"A backfill of {len(days)} days, {_AT_ONCE} runs at a time, took {seconds:.0f} s.")
    for what, count in counts.items():
        print(f"{count:6} {what}")
    print(f"Left behind: {json.dumps(left) if left else 'nothing'}")
    return set(counts.values()) == {len(days)} and not left


def _backfill(
    settings: Settings, database: str, connection: dict[str, str], days: list[str]
) -> tuple[list[Any], float]:
    airflow = Airflow(
        settings.new_folder("airflow"),
        connections={"kubernetes_default": connection},
        settings={"core.parallelism": 6},
        database_url=database,
    )
    shutil.copy(Path(__file__).with_name("backfill_dag.py"), airflow.dags)
    with airflow:
        poll(lambda: airflow.api.find(f"dags/{_DAG}"), "the DAG")
        airflow.stop("dag-processor")
        began = time.monotonic()
        span = ("--from-date", days[0], "--to-date", days[-1], "--max-active-runs", str(_AT_ONCE))
        airflow.cli("backfill", "create", "--dag-id", _DAG, *span)
        while True:
            airflow.check()
            found = _runs(airflow, len(days))
            states = Counter(each["state"] for each in found)
            note(str(dict(states)))
            seconds = time.monotonic() - began
            if (found and states.keys() <= set(FINISHED)) or seconds > 300 + _SECONDS_PER_RUN * len(days):
                return [_facts(airflow, each) for each in found], seconds
            time.sleep(15)


def _runs(airflow: Airflow, expected: int) -> list[Any]:
    path, page = f"dags/{_DAG}/dagRuns", 50
    return [
        each
        for offset in range(0, expected + 1, page)
        for each in airflow.api.request("GET", path, limit=page, offset=offset, run_type="backfill")[
            "dag_runs"
        ]
    ]


def _facts(airflow: Airflow, dag_run: dict[str, Any]) -> dict[str, Any]:
    task = Run(airflow.api, _DAG, dag_run["dag_run_id"]).task("train")
    value, log = task.xcom() or {}, task.log()
    # Only a trigger follows the output of a deferred task's job.
    followed = f'Result: "{dag_run["logical_date"][:10]}"' in log and "Pausing task as DEFERRED" in log
    if dag_run["state"] != "success" or not followed or "Trigger fired event" not in log:
        note(f"{dag_run['dag_run_id']} is {dag_run['state']}. Its log ends:\n{log[-4000:]}")
    return {
        "day": dag_run["logical_date"][:10],
        "succeeded": dag_run["state"] == "success",
        "deferred": followed,
        "job": value.get("name"),
        "result": value.get("result"),
    }


async def _left_behind(testbed: Testbed, namespace: str) -> dict[str, int]:
    """Our objects that remain once the cluster has had time to remove the expired jobs."""
    deadline = time.monotonic() + 180
    while True:
        found = {
            each: await testbed.admin.items(each, namespace, labelSelector=tracking.JOB)
            for each in _RESOURCES
        }
        left = {str(resource): len(items) for resource, items in found.items() if items}
        if not left or time.monotonic() > deadline:
            return left
        await asyncio.sleep(2)
