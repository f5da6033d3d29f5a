"""A checked manifest, seen in the same way whatever its kind."""

from dataclasses import dataclass

from airflow_mpi_provider.spec.kinds import KINDS, Kind
from airflow_mpi_provider.spec.manifest.objects import KIND_NAMES, Object
from airflow_mpi_provider.spec.values import Value

_ROLES_KEY = {"mpi": "mpiReplicaSpecs", "mxnet": "mxReplicaSpecs"}
_JOB_RETRIES = 6
"""What Kubernetes grants a pod that asks to be restarted and sets no limit."""


@dataclass(frozen=True)
class ReplicaSet:
    """One pod template of the manifest, with what stands around it."""

    name: str
    """As in ``Group.name``: ``launcher``, ``server``, ``worker-<set>``."""
    keys: tuple[str, ...]
    """The way to it from the job's ``spec``."""
    fields: Object
    wanted_container: str

    @property
    def path(self) -> str:
        return ".".join(("manifest.spec", *self.keys))

    @property
    def template(self) -> Object:
        template: Object = self.fields["template"]
        return template

    @property
    def main(self) -> Object:
        containers: list[Object] = self.template["spec"]["containers"]
        return next((each for each in containers if each["name"] == self.wanted_container), containers[0])

    @property
    def restart(self) -> str | None:
        policy: str | None = self.fields.get("restartPolicy") or self.template["spec"].get("restartPolicy")
        return policy

    @property
    def probed_port(self) -> int | None:
        """The port that the main container's TCP probes try."""
        named = {port.get("name"): port["containerPort"] for port in self.main.get("ports", ())}
        for key in ("startupProbe", "readinessProbe", "livenessProbe"):
            match self.main.get(key):
                case {"tcpSocket": {"port": int() | str() as port}}:
                    return port if isinstance(port, int) else named.get(port)
        return None


def line_of(container: Object) -> tuple[str, ...]:
    """A container's command line, as far as the manifest shows it: an image's ENTRYPOINT may precede it."""
    return (*container.get("command", ()), *container.get("args", ()))


class Origin(Value):
    job: Object
    beside: tuple[Object, ...] = ()
    distribution: str | None = None
    """The MPI implementation of a v1alpha2 job, for which v1 has no field."""

    @property
    def kind(self) -> Kind:
        return KINDS[KIND_NAMES[self.job["kind"]]]

    @property
    def version(self) -> str:
        return str(self.job["apiVersion"]).partition("/")[2]

    @property
    def name(self) -> str:
        metadata = self.job["metadata"]
        return str(metadata.get("name") or metadata.get("generateName", ""))

    @property
    def spec(self) -> Object:
        spec: Object = self.job["spec"]
        return spec

    @property
    def run_policy(self) -> Object:
        """A ChainerJob keeps its deadline and retries on its master."""
        policy: Object = self.spec.get("runPolicy" if "runPolicy" in self.spec else "master", {})
        return policy

    @property
    def implementation(self) -> str:
        return str(self.spec.get("mpiImplementation") or self.distribution or "OpenMPI")

    @property
    def retries(self) -> int | None:
        """Of the lead, if the manifest asks for any."""
        asks = self.kind.name != "mxnet" and self.replica_set(self.kind.lead).restart == "OnFailure"
        limit: int | None = self.run_policy.get("backoffLimit", _JOB_RETRIES if asks else None)
        return limit

    def replica_set(self, name: str) -> ReplicaSet:
        return next(each for each in self.replica_sets() if each.name == name)

    def replica_sets(self) -> list[ReplicaSet]:
        container = self.spec.get("mainContainer", "") if self.kind.name == "mpi" else self.kind.container
        if key := _ROLES_KEY.get(self.kind.name):
            # To MPIJob v1, mainContainer is only where the launcher's ranks start.
            return [
                ReplicaSet(role.lower(), (key, role), fields, "" if role == "Launcher" else container)
                for role, fields in self.spec[key].items()
            ]
        return [
            ReplicaSet("master", ("master",), self.spec["master"], container),
            *(
                ReplicaSet(f"worker-{name}", ("workerSets", name), fields, container)
                for name, fields in self.spec.get("workerSets", {}).items()
            ),
        ]
