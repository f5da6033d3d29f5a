"""A plan as it may be shown in a log, an XCom or a terminal."""

import base64

from airflow_mpi_provider.render.plan import Manifest, Plan

_HIDDEN = "hidden"
# Still base64, so that the manifest stays valid.
_STAND_INS = {"data": base64.b64encode(_HIDDEN.encode()).decode(), "stringData": _HIDDEN}
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def shown(plan: Plan) -> list[Manifest]:
    """The plan's manifests, with the values of its Secrets hidden."""
    return [_hidden(manifest) if manifest["kind"] == "Secret" else manifest for manifest in plan.manifests]


def _hidden(secret: Manifest) -> Manifest:
    hidden = {key: dict.fromkeys(secret[key], text) for key, text in _STAND_INS.items() if secret.get(key)}
    metadata = secret["metadata"]
    if _LAST_APPLIED in metadata.get("annotations", {}):
        hidden["metadata"] = metadata | {"annotations": metadata["annotations"] | {_LAST_APPLIED: _HIDDEN}}
    return secret | hidden
