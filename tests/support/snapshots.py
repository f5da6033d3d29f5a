"""Builds what a back end would see of a job. The job is made at T0, and its pods start 5 s later."""

from dataclasses import replace

from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.stored.status import JobRef
from airflow_mpi_provider.job.stored.tracking import Limits, Record
from airflow_mpi_provider.kubernetes.states.snapshot import Condition, Container, JobObject, Pod, Snapshot
from tests.support.crds import RESOURCES

T0 = 1_800_000_000.0
NAME = "train-0123456789-0"
EVICTED_BY_POLICY = f"Pod ns/{NAME} has condition DisruptionTarget matching FailJob rule at index 0"


def holds(kind, at, reason="", message=""):
    return Condition(kind, True, T0 + at, reason, message)


def resumed(at):
    return Condition("Suspended", False, T0 + at)


def running(role, index=0, since=5, created=0, **fields):
    name = f"{NAME}-{role}-{index}"
    defaults = {"hostname": name, "node": f"node-{index}", "phase": "Running", "wrapped": True}
    main = Container("main", "running", started_at=T0 + since)
    return Pod(name, f"{name}@{created}", role, T0 + created, main, index, **defaults | fields)


def pending(role, index=0, reason="", message="", **fields):
    main = Container("main", "waiting", reason, message)
    return replace(running(role, index, phase="Pending", **fields), main=main)


def exited(pod, code, at, message="", reason=""):
    ended = {"state": "terminated", "exit_code": code, "finished_at": T0 + at}
    main = replace(pod.main, message=message, reason=reason, **ended)
    return replace(pod, main=main, phase="Failed" if code else "Succeeded")


def deleted(pod, at):
    return replace(pod, deleted_at=T0 + at, grace_seconds=30)


def evicted(pod, at, reason="EvictionByEvictionAPI", message=""):
    return replace(deleted(pod, at), disruption=holds("DisruptionTarget", at, reason, message))


def child(*conditions):
    return JobObject(f"{NAME}-worker", "child", T0, conditions=conditions)


def job(*present, conditions=(), kind="mpi", backend="native", children=(), events=(), root=None, **record):
    """``root`` holds further fields of the root object, and the other keywords those of its record."""
    sizes = {FRAMEWORKS[kind].lead: 1, "worker": 2}
    usual = {"pods": sizes, "backoff_limit": 0, "max_restarts": 3, "limits": Limits(start=600)}
    version = RESOURCES[kind].api_version if backend == "kubeflow" else "batch/v1"
    ref = JobRef(name=NAME, namespace="ns", uid="root", kind=kind, backend=backend, api_version=version)
    made = JobObject(NAME, "root", T0, Record(**usual | record), tuple(conditions), **root or {})
    return Snapshot(ref, made, tuple(children), present, tuple(events))


LAUNCHER = running("launcher")
WORKERS = (running("worker", 0), running("worker", 1, memory_limit="2Gi"))
