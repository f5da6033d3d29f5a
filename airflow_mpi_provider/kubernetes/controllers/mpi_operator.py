"""mpi-operator's MPIJob v2beta1, and what training-operator's MPIJob v1 shares with it."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

from airflow_mpi_provider.frameworks.mpi import MPISpec
from airflow_mpi_provider.job.launch_plan import HOSTFILE
from airflow_mpi_provider.job.spec.command_line import launch_part
from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.parsed_manifest import ParsedManifest, ReplicaSet, command_line
from airflow_mpi_provider.job.spec.problems import Problem
from airflow_mpi_provider.job.spec.values import Count, PodPath, Value
from airflow_mpi_provider.kubernetes.controllers.kubeflow import (
    JOB_ROLE,
    KubeflowController,
    ReplicaSpec,
    RunPolicy,
    SingleReplica,
    set_field,
)
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods
from airflow_mpi_provider.kubernetes.transports.base import Network
from airflow_mpi_provider.kubernetes.transports.ssh import OpenSsh

_STARTS_RANKS = re.compile(r"\b(mpirun|mpiexec|orterun|prterun|horovodrun|deepspeed)\b")


class _Roles(Value):
    Launcher: SingleReplica
    Worker: ReplicaSpec | None = None


class MPIJobFields(Value):
    slotsPerWorker: Count = 1
    runPolicy: RunPolicy | None = None
    mpiReplicaSpecs: _Roles


class _V2beta1(MPIJobFields):
    mpiImplementation: Literal["OpenMPI", "Intel", "MPICH"] = "OpenMPI"
    sshAuthMountPath: PodPath | None = None
    launcherCreationPolicy: Literal["AtStartup", "WaitForWorkersReady"] = "AtStartup"
    runLauncherAsWorker: bool = False


class MPIJob(KubeflowController):
    kind = "MPIJob"
    plural = "mpijobs"
    framework = "mpi"
    roles_key = "mpiReplicaSpecs"
    name_labels: ClassVar[tuple[str, ...]] = (*KubeflowController.name_labels, "mpi-job-name", "mpi_job_name")

    def _normalize(self, fields: Manifest) -> Iterator[Problem]:
        yield from super()._normalize(fields)
        # Before the check, since this mistake and a string for a command come from the same example.
        match fields:
            case {
                "mpiReplicaSpecs": {"Worker": {"template": {"spec": {"containers": [dict() as main, *_]}}}}
            }:
                parts: list[Any] = [main.get("command", []), main.get("args", [])]
                line = [str(word) for part in parts for word in (part if isinstance(part, list) else [part])]
                if (started := launch_part(line) or launch_part(" ".join(line))) and "sshd" not in str(line):
                    yield Problem(
                        "manifest.spec.mpiReplicaSpecs.Worker.template.spec.containers[0].command",
                        f"workers must not run {started[0]}: the launcher starts the ranks in them. "
                        "Remove the worker's command and args, and keep that line on the launcher",
                    )

    def _has_default_command(self, worker: Manifest) -> bool:
        """Whether the controller chooses this container's command."""
        return not command_line(worker)

    def _mpi_manifest(self, job: Manifest, implementation: str | None, **more: Any) -> ParsedManifest:
        fields = job["spec"]
        roles = job["spec"][self.roles_key]
        sets = [ReplicaSet("launcher", (self.roles_key, "Launcher"), roles["Launcher"])]
        if worker := roles.get("Worker"):
            found = ("worker", (self.roles_key, "Worker"), worker, fields.get("mainContainer", ""))
            default = self._has_default_command(ReplicaSet(*found).main)
            sets.append(ReplicaSet(*found, default_replicas=0, has_default_command=default))
        parameters = {
            "workers": roles.get("Worker", {}).get("replicas", 0),
            "slots_per_worker": fields.get("slotsPerWorker", 1),
            "mpi_implementation": implementation or "OpenMPI",
        }
        return self._manifest(job, sets, parameters, **more)

    def _fields(self, context: RenderContext, all_pods: Sequence[Pods]) -> Manifest:
        slots = max(pods.group.slots for pods in all_pods)
        return {"slotsPerWorker": slots, **super()._fields(context, all_pods)}

    def update(self, context: RenderContext, all_pods: Sequence[Pods], manifest: ParsedManifest) -> Manifest:
        assert isinstance(context.spec, MPISpec)
        fields = super().update(context, all_pods, manifest)
        set_field(fields, "slotsPerWorker", context.spec.slots_per_worker, 1)
        return fields


class MPIJobV2(MPIJob):
    api_version = "kubeflow.org/v2beta1"
    schemas = {api_version: _V2beta1}
    network = Network(
        OpenSsh(mounts_home=False),
        HOSTFILE,
        lead_host="{name}-launcher.{domain}",
        index_label=MPIJob.index_label,
    )
    managed_by = "kubeflow.org/mpi-operator"
    managed_by_kueue = True
    # The MPIJob reports what happens to this Job only once its pod is gone. A TTL would remove only this Job.
    lead_job_suffix = "-launcher"
    operator_name = "mpi-operator"

    def pod_labels(self, context: RenderContext, group: Group, index: int | None) -> dict[str, str]:
        labels = self._job_labels(context) | {JOB_ROLE: group.role}
        # A launcher that hosts ranks takes the index 0. The workers' names stay, but their labels move up.
        launcher_computes = bool(context.groups[0].slots)
        if index is not None and group.role == "worker":
            labels[self.index_label] = str(index + 1 if launcher_computes else index)
        elif index is not None and launcher_computes:
            labels[self.index_label] = "0"
        return labels

    def wrap(self, context: RenderContext, all_pods: Sequence[Pods]) -> tuple[Manifest, list[Manifest]]:
        launcher, *workers = all_pods
        folder, _, file = HOSTFILE.rpartition("/")
        # The controller mounts the hostfile on the launcher alone, but ranks are told of it too.
        for pods in workers:
            if not pods.has_mount_within(folder):
                source = {"name": f"{context.name}-config", "items": [{"key": file, "path": file}]}
                pods.add_volume("airflow-mpi-hostfile", {"configMap": source})
                pods.mount("airflow-mpi-hostfile", folder)
        fields = self._fields(context, all_pods)
        fields["runPolicy"]["backoffLimit"] = context.spec.backoff_limit
        _set_mpi_fields(fields, context, None)
        set_field(fields, "runLauncherAsWorker", bool(launcher.group.slots), False)
        return fields, []

    def runs_as_written(self, spec: MPISpec) -> bool:
        if not super().runs_as_written(spec) or (spec.ssh and (spec.ssh.port or spec.ssh.command)):
            return False
        # The controller starts no sshd in a worker that has a command, so mpirun would find nobody there.
        assert spec.manifest is not None
        launcher, *workers = map(spec.manifest.replica_set, spec.groups())
        line = " ".join(command_line(launcher.main))
        return not (any(each.only_idles for each in workers) and _STARTS_RANKS.search(line))

    def update(self, context: RenderContext, all_pods: Sequence[Pods], manifest: ParsedManifest) -> Manifest:
        fields = super().update(context, all_pods, manifest)
        _set_mpi_fields(fields, context, "OpenMPI")
        return fields

    def _parse(self, job: Manifest) -> ParsedManifest:
        fields = job["spec"]
        return self._mpi_manifest(
            job,
            fields.get("mpiImplementation"),
            ssh_home=fields.get("sshAuthMountPath"),
            lead_is_worker="always" if fields.get("runLauncherAsWorker") else "never",
        )

    def _problems(self, replicas: ReplicaSet) -> Iterator[Problem]:
        if replicas.restart in ("Always", "ExitCode"):
            yield Problem(f"{replicas.path}.restartPolicy", "must be Never or OnFailure")


def _set_mpi_fields(fields: Manifest, context: RenderContext, default_implementation: str | None) -> None:
    spec = context.spec
    assert isinstance(spec, MPISpec)
    set_field(fields, "mpiImplementation", spec.mpi_implementation, default_implementation)
    set_field(fields, "sshAuthMountPath", spec.ssh and spec.ssh.home)


def tell_roles(all_pods: Sequence[Pods]) -> None:
    """Set the variable that mpi-operator does, and that images' entry points read."""
    for pods in all_pods:
        pods.set_env({"K_MPI_JOB_ROLE": pods.group.role})
