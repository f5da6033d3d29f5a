"""An admin's view of one namespace, on plain dicts. It shares no code with the product that it checks."""

import base64
import json
import ssl
import time
from pathlib import Path

import httpx
import yaml

_GROUPS = {
    "api/v1": "configmaps events limitranges namespaces nodes persistentvolumeclaims persistentvolumes pods "
    "resourcequotas secrets serviceaccounts services",
    "apis/apps/v1": "deployments replicasets statefulsets",
    "apis/batch/v1": "jobs",
    "apis/rbac.authorization.k8s.io/v1": "clusterrolebindings clusterroles rolebindings roles",
}
_CLUSTER_WIDE = {"clusterrolebindings", "clusterroles", "namespaces", "nodes", "persistentvolumes"}
_COMMON = {
    plural: (prefix, plural not in _CLUSTER_WIDE) for prefix in _GROUPS for plural in _GROUPS[prefix].split()
}
_MERGE = {"Content-Type": "application/merge-patch+json"}


class KubeError(Exception):
    def __init__(self, response):
        request = response.request
        super().__init__(f"{request.method} {request.url.path}: {response.status_code} {response.text}")
        self.status = response.status_code


def wait_for(condition, what="a condition", timeout=180):
    """Poll until ``condition()`` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up after {timeout} s of waiting for {what}."
        time.sleep(0.25)
    return value


class Kube:
    """Resources are named by their plural, as for kubectl: ``pods``, ``jobs``, ``mpijobs``."""

    wait_for = staticmethod(wait_for)

    def __init__(self, kubeconfig: Path, namespace="default", http=None):
        self.kubeconfig, self.namespace = kubeconfig, namespace
        self._http = http or _client(yaml.safe_load(kubeconfig.read_text()))
        self._resources = dict(_COMMON)

    def within(self, namespace):
        return Kube(self.kubeconfig, namespace, self._http)

    def close(self):
        self._http.close()

    def request(self, method, path, **options):
        response = self._http.request(method, path, **options)
        if response.is_error:
            raise KubeError(response)
        return response

    def stream(self, path, **options):
        return self._http.stream("GET", path, **options)

    def get(self, plural, name):
        """The object, or None if there is none."""
        return self._unless_missing("GET", self._path(plural, name))

    def list(self, plural, labels="", fields=""):
        query = {"labelSelector": labels, "fieldSelector": fields}
        return self.request("GET", self._path(plural), params=query).json()["items"]

    def names(self, plural, labels=""):
        return [each["metadata"]["name"] for each in self.list(plural, labels)]

    def create(self, manifest, dry_run=False):
        """Create an object under strict validation, so that an unknown field is an error."""
        query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        return self.request("POST", self._path(_plural(manifest["kind"])), params=query, json=manifest).json()

    def add(self, kind, name, **fields):
        """Create an object from its parts: ``kube.add("Secret", "token", stringData={"key": "value"})``."""
        prefix, _ = self._resource(_plural(kind))
        metadata = {"name": name} | fields.pop("metadata", {})
        return self.create(
            {"apiVersion": prefix.partition("/")[2], "kind": kind, "metadata": metadata} | fields
        )

    def patch(self, plural, name, change):
        """Apply a JSON merge patch: None removes a key, and lists are replaced."""
        return self.request(
            "PATCH", self._path(plural, name), content=json.dumps(change), headers=_MERGE
        ).json()

    def patch_status(self, plural, name, status):
        # ChainerJob has no status subresource.
        target = name if plural == "chainerjobs" else f"{name}/status"
        return self.patch(plural, target, {"status": status})

    def delete(self, plural, name, grace=None):
        """Delete an object and its dependants, if it exists, without waiting."""
        options = {"propagationPolicy": "Background", "gracePeriodSeconds": grace}
        self._unless_missing("DELETE", self._path(plural, name), json=options)

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        self.request("POST", self._path("pods", f"{pod}/eviction"), json=eviction)

    def pods(self, role=None, phase=None):
        labels = f"airflow-mpi/role={role}" if role else ""
        return self.list("pods", labels, f"status.phase={phase}" if phase else "")

    def wait_for_pods(self, count=1, role=None, phase="Running"):
        """Wait until at least ``count`` such pods exist, and return them."""

        def enough():
            found = self.pods(role, phase)
            return found if len(found) >= count else None

        return wait_for(enough, f"{count} {role or 'any'} pod(s) in phase {phase} in {self.namespace}")

    def wait_for_end(self, name):
        """Its Job may keep a deleted pod long after it has ended."""

        def has_ended():
            pod = self.get("pods", name)
            return pod is None or pod["status"]["phase"] in ("Succeeded", "Failed")

        wait_for(has_ended, f"pod {name} to end")

    def wait_for_no_pods(self, role=None, phase=None):
        wait_for(lambda: not self.pods(role, phase), f"the pods in {self.namespace} to go")

    def log(self, pod, container=None):
        """By default the main container's, as with kubectl."""
        container = container or self.get("pods", pod)["spec"]["containers"][0]["name"]
        query = {"container": container}
        return self.request("GET", self._path("pods", f"{pod}/log"), params=query).text

    def token(self, service_account):
        request = {"spec": {"expirationSeconds": 86400}}
        path = self._path("serviceaccounts", f"{service_account}/token")
        return self.request("POST", path, json=request).json()["status"]["token"]

    def write_kubeconfig(self, path, token=None):
        """Write a kubeconfig whose context is this namespace, for the admin or the holder of ``token``."""
        config = yaml.safe_load(self.kubeconfig.read_text())
        config["contexts"][0]["context"]["namespace"] = self.namespace
        if token:
            config["users"][0]["user"] = {"token": token}
        path.touch(mode=0o600)
        path.write_text(yaml.safe_dump(config))
        return path

    def _unless_missing(self, method, path, **options):
        try:
            return self.request(method, path, **options).json()
        except KubeError as error:
            if error.status == 404:
                return None
            raise

    def _path(self, plural, name=None):
        prefix, namespaced = self._resource(plural)
        scope = f"/namespaces/{self.namespace}" if namespaced else ""
        return f"/{prefix}{scope}/{plural}" + (f"/{name}" if name else "")

    def _resource(self, plural):
        if plural not in self._resources:
            accept = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"
            for group in self.request("GET", "/apis", headers={"Accept": accept}).json()["items"]:
                for version in group["versions"]:
                    prefix = f"apis/{group['metadata']['name']}/{version['version']}"
                    for each in version.get("resources", []):
                        self._resources.setdefault(each["resource"], (prefix, each["scope"] == "Namespaced"))
        return self._resources[plural]

    def serves(self, plural):
        """The preferred version of a resource, or None if the server does not know it."""
        try:
            return self._resource(plural)[0].rpartition("/")[2]
        except KeyError:
            return None


def _client(config):
    cluster = config["clusters"][0]["cluster"]
    return httpx.Client(
        base_url=cluster["server"],
        verify=ssl.create_default_context(
            cadata=base64.b64decode(cluster["certificate-authority-data"]).decode()
        ),
        headers={"Authorization": f"Bearer {config['users'][0]['user']['token']}"},
        timeout=120,
        trust_env=False,
    )


def _plural(kind):
    word = kind.lower()
    return f"{word[:-1]}ies" if word.endswith("y") else f"{word}es" if word.endswith("s") else f"{word}s"
