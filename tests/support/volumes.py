"""A PersistentVolumeClaim whose files the test can see."""

from contextlib import contextmanager


@contextmanager
def claim(kube, name, parent):
    """Yields the folder behind it."""
    (folder := parent / name).mkdir()
    storage, size = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}, {"storage": "1Mi"}
    disk = {"claimRef": {"namespace": kube.namespace, "name": name}, "hostPath": {"path": str(folder)}}
    kube.add("PersistentVolume", kube.namespace, spec=storage | disk | {"capacity": size})
    try:
        wish = {"resources": {"requests": size}, "volumeName": kube.namespace}
        kube.add("PersistentVolumeClaim", name, spec=storage | wish)
        yield folder
    finally:
        kube.delete("persistentvolumes", kube.namespace)
