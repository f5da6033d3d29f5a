"""The agent: its key, its settings, and what tells each pod who it is. The program itself is in
``agent/``."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from airflow_mpi_provider.agent.job import Job
from airflow_mpi_provider.job.spec.job import Ssh
from airflow_mpi_provider.kubernetes.render import wrapper
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods
from airflow_mpi_provider.kubernetes.transports.base import Network, Setup, Transport
from airflow_mpi_provider.kubernetes.transports.ssh import host_port, reserve_port

_KEYS = f"{wrapper.HOME}-agent"
_KEY = "key.pem"
_PORT = 2223


@dataclass(frozen=True)
class Agent(Transport):
    network: Network
    fallback: Transport | None = None
    """For an image that turns out to have no Python."""
    own_line: bool = False
    ranks: Mapping[str, Any] | None = None
    """See `Job`."""

    name = "agent"
    uses_sshd = False

    def configure(self, context: RenderContext, all_pods: Sequence[Pods], options: Ssh) -> Setup:
        other = self.fallback.configure(context, all_pods, options) if self.fallback else Setup()
        lead, *workers = all_pods
        port = host_port(context, 1) if lead.spec.get("hostNetwork") else _PORT
        for pods in all_pods:
            pods.set_env(
                {
                    "AIRFLOW_MPI_POD": _field("metadata.name"),
                    "AIRFLOW_MPI_POD_ADDRESS": _field("status.podIP"),
                }
            )
            if workers:
                source = {"secretName": f"{context.name}-agent", "defaultMode": 0o444}
                pods.add_volume("airflow-mpi-agent", {"secret": source})
                pods.mount("airflow-mpi-agent", _KEYS, readOnly=True)
        for pods in workers:
            index = _field(f"metadata.labels['{self.network.index_label}']")
            pods.set_env({"AIRFLOW_MPI_GROUP": pods.group.name, "AIRFLOW_MPI_INDEX": index})
        reserve_port([lead] if workers else [], port)
        key = {_KEY: base64.b64encode(new_key()).decode()}
        return Setup(
            {**other.settings, "transport": (self.fallback or self).name, "may_use_agent": True},
            {**other.files, "agent.json": json.dumps(self._job(context, all_pods, port)._asdict())},
            [
                *other.objects,
                *([context.child("v1", "Secret", "agent", immutable=True, data=key)] if workers else []),
            ],
        )

    def _job(self, context: RenderContext, all_pods: Sequence[Pods], port: int) -> Job:
        spec, attempt = context.spec, context.attempt
        assert self.network.lead_host is not None
        lead = all_pods[0].spec.get("hostname", context.root_name)
        return Job(
            name=context.name,
            lead=self.network.lead_host.format(name=context.name, lead=lead, domain=context.domain),
            port=port,
            groups=[(pods.group.name, pods.group.replicas, pods.group.slots) for pods in all_pods],
            key_file=f"{_KEYS}/{_KEY}",
            grace=wrapper.grace(all_pods),
            patience=wrapper.patience(context),
            run_limit=context.run_seconds,
            stall_limit=spec.limits.stall,
            progress_patterns=[spec.progress_pattern, *spec.metric_patterns.values()]
            if spec.progress_pattern
            else [],
            restart_on=spec.restart_on,
            restarts=attempt.restarts,
            max_restarts=spec.max_restarts,
            replaces_workers=self.network.heals(context),
            keeps_workers=spec.clean_pod_policy == "None",
            backoff_limit=spec.backoff_limit,
            own_line=self.own_line,
            ranks=self.ranks,
            secret_mounts=sorted({path for pods in all_pods for path in pods.secret_mounts()}),
        )


def _field(path: str) -> Manifest:
    return {"fieldRef": {"fieldPath": path}}


def new_key() -> bytes:
    """A key and its certificate. That holds whatever a node's clock says, and goes with the job."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=airflow-mpi")
    since, until = (datetime(year, 1, 1, tzinfo=timezone.utc) for year in (1971, 2200))
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), since, until)
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM)
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()) + certificate
