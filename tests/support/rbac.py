"""The roles in deploy/rbac, which are all that the product is granted on real pods."""

import yaml

from sandbox.layout import CHECKOUT
from tests.support.kube import KubeError, wait_for

DEPLOY = CHECKOUT / "deploy"
ACCOUNT = "airflow-mpi"
ROLES = sorted(path.stem for path in (DEPLOY / "rbac").glob("*.yaml") if path.stem != "account")


def documents(name):
    return list(yaml.load_all((DEPLOY / name).read_bytes(), yaml.CSafeLoader))


def permissions(role):
    """What a role grants, as (verb, group, resource)."""
    return {
        (verb, group, resource)
        for rule in documents(f"rbac/{role}.yaml")[0]["rules"]
        for verb in rule["verbs"]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
    }


def grant(kube, roles=ROLES):
    """Apply these roles in the namespace of ``kube``, and return a token of the account that holds them."""
    for name in ("account", *roles):
        for manifest in documents(f"rbac/{name}.yaml"):
            try:
                kube.create(manifest)
            except KubeError as error:
                if error.status != 409:
                    raise
    token = kube.token(ACCOUNT)
    wanted = sum(len(documents(f"rbac/{role}.yaml")[0]["rules"]) for role in roles)
    wait_for(lambda: len(_namespaced_rules(kube, token)) >= wanted, "the roles to take effect")
    return token


def _namespaced_rules(kube, token):
    reply = kube.request(
        "POST",
        "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews",
        json={"spec": {"namespace": kube.namespace}},
        headers={"Authorization": f"Bearer {token}"},
    )
    # Everyone may ask about themselves.
    return [rule for rule in reply.json()["status"]["resourceRules"] if "self" not in rule["resources"][0]]


def restrict(kube):
    """Enforce Pod Security ``restricted`` in the namespace of ``kube``."""
    label = {"pod-security.kubernetes.io/enforce": "restricted"}
    kube.patch("namespaces", kube.namespace, {"metadata": {"labels": label}})

    def refuses_root():
        pod = {"metadata": {"name": "root"}, "spec": {"containers": [{"name": "main", "image": "none"}]}}
        try:
            kube.create({"apiVersion": "v1", "kind": "Pod"} | pod, dry_run=True)
        except KubeError as error:
            return "violates PodSecurity" in str(error)
        return False

    wait_for(refuses_root, "Pod Security to take effect")
