"""Whether this machine can run the sandbox, and what to do if it cannot."""

import os
import platform
import shutil
import subprocess

from sandbox.layout import CHECKOUT

OWN_CLUSTER_ADVICE = """\
Any other cluster will do. With kind:

  kind create cluster
  docker build -t airflow-mpi-demo:dev deploy
  kind load docker-image airflow-mpi-demo:dev
  export KUBECONFIG=~/.kube/config

The image's recipe is deploy/Dockerfile."""


def unavailable_reason() -> str | None:
    """Say why the sandbox cannot run here, or return ``None`` if it can."""
    if platform.system() != "Linux":
        return f"it needs Linux, and this is {platform.system()}"
    if os.geteuid() != 0:
        return "it needs root, to map user ids into its namespaces"
    if platform.machine() != "x86_64":
        return f"its packages are for x86_64, and this is {platform.machine()}"
    for program in ("apt-get", "dpkg-deb", "unshare", "nsenter"):
        if shutil.which(program) is None:
            return f"it needs Debian or Ubuntu, and `{program}` is missing"
    if any(CHECKOUT.is_relative_to(folder) for folder in ("/run", "/var/lib", "/var/log")):
        return f"it hides /run, /var/lib and /var/log from the cluster, and the checkout is in {CHECKOUT}"
    trial = "unshare --user --map-root-user --mount --net --pid --fork --mount-proc true"
    result = subprocess.run(trial.split(), capture_output=True, text=True, check=False)
    if result.returncode:
        return f"it needs user namespaces, which are refused here ({result.stderr.strip()})"
    return None
