"""The causes that we recognise, and what to try for each. Within a table the first match wins.

Patterns repeat nothing without a bound, so that no output can make them slow.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from airflow_mpi_provider.agent.output import patterns
from airflow_mpi_provider.job.stored.status import Cause


@dataclass(frozen=True)
class KnownError:
    pattern: str
    cause: str
    """A clause for the headline."""
    advice: str


def match_known(errors: Iterable[KnownError], lines: list[str]) -> tuple[KnownError, str] | None:
    """The first error that shows, and the first line that shows it."""
    text = "\n".join(lines)
    for error in errors:
        if match := re.search(error.pattern, text):
            return error, lines[text.count("\n", 0, match.start())]
    return None


MORE_MEMORY = (
    "Raise `memory` in `resources_per_worker`, or use less: smaller batches, fewer data-loader processes, "
    "fewer ranks per pod. Files in /dev/shm count towards the limit."
)
KILLED_WITHOUT_LIMIT = (
    "A node that runs short of memory kills such processes first: look at its events and its kernel's log, "
    "and "
    "request what the job uses in `resources_per_worker`. Otherwise look for a watchdog or `kill` in the "
    "program."
)
SAME_COLLECTIVES = (
    "Check that all ranks make the same collective calls in the same order, and that none lags."
)
_USE_THE_AGENT = (
    'Or do without SSH: in an image with Python 3.8 or later, `transport="agent"` needs no sshd, user or '
    "capability."
)
_ENTRY_POINT = "If the image's entry point sets that up, as NVIDIA's and AWS's do, set `pod.use_entrypoint`."
UNKNOWN = 'Read the task log above this report. `clean_pod_policy="None"` keeps the pods for inspection.'
ABORT_ON_EXCEPTION = (
    "An uncaught exception does not end an mpi4py program: the rank waits for the others in MPI_Finalize. "
    "Start it with `python -m mpi4py script.py`, or use `@task.mpi`, and the job fails at once."
)
CRASH = (
    "This is a crash in native code. Set PYTHONFAULTHANDLER=1 in `env_vars` to see where, and check that the "
    "image's libraries were built for its MPI and CUDA versions."
)
SIGNAL_ADVICE = {
    4: "The node's processor lacks an instruction that the program was built for. Rebuild it, or pick nodes "
    "with `pod.node_selector`.",
    6: CRASH,
    7: "A bus error usually means that /dev/shm is full. Raise `pod.shm_size`.",
    9: MORE_MEMORY,
    11: CRASH,
}

FAULTY_GPU = KnownError(
    patterns.HARDWARE,
    "the GPU is faulty",
    'Tell the cluster\'s operators. With "hardware" in `restart_on`, the job restarts and keeps off that '
    "node.",
)

PROGRAM = (
    FAULTY_GPU,
    KnownError(
        r"environment variable (?:RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT) expected",
        "the program expects torchrun's variables",
        "Run it with `PyTorchJobOperator` (`kind: pytorch`), which sets them for every rank.",
    ),
    KnownError(
        r"ibv_(?:reg_mr|create_cq|create_qp)\S{0,3}.{0,200}(?:Cannot allocate memory|failed)"
        r"|max locked memory|RLIMIT_MEMLOCK",
        "the limit on locked memory is too low for RDMA",
        "Set `pod.rdma`, which grants IPC_LOCK, or have the container runtime's memlock limit raised "
        "(`ulimit -l`). The pod's `memory` has no bearing on it.",
    ),
    KnownError(
        r"CUDA out of memory|CUDA error: out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
        r"|OOM when allocating tensor|cuda\.memory\.OutOfMemoryError|cudaMalloc (?:retry )?failed"
        r"|CUBLAS_STATUS_ALLOC_FAILED|Cuda failure (?:2 )?'out of memory'",
        "the GPU ran out of memory",
        "Use a smaller batch or model, and check that each rank selects its own GPU by its local rank.",
    ),
    KnownError(
        r"PTX was compiled with an unsupported toolchain|Error 80[34]: |CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"
        r"|unsupported display driver / cuda driver combination|cudaErrorUnsupportedPtxVersion"
        r"|driver version is insufficient|NVIDIA driver on your system is too old",
        "the node's driver is too old for the image's CUDA",
        "Use an image built for an older CUDA, or nodes with a newer driver. NVIDIA's compatibility "
        f"libraries can bridge the two. {_ENTRY_POINT}",
    ),
    KnownError(
        r"no kernel image is available",
        "the image's CUDA does not suit the node's driver or GPU",
        "Use an image built for a CUDA version and a GPU model that these nodes support.",
    ),
    KnownError(
        r"no CUDA-capable device|No CUDA GPUs are available|Found no NVIDIA driver|CUDA_ERROR_NO_DEVICE"
        r"|libcuda\.so\.1: cannot open",
        "no GPU is visible",
        'Ask for GPUs with `resources_per_worker={"gpu": …}`.',
    ),
    KnownError(
        r"invalid device ordinal|Duplicate GPU detected",
        "ranks and GPUs do not match",
        "Run one rank per GPU (`slots_per_worker`), and select the GPU by the local rank.",
    ),
    KnownError(
        r"insufficient shared memory|out of shared memory|creating shared memory segment",
        "/dev/shm is full",
        "Raise `pod.shm_size`.",
    ),
    KnownError(
        patterns.TIMED_OUT,
        "it waited in vain for another rank, which is the one to look at",
        SAME_COLLECTIVES,
    ),
    KnownError(
        r"NCCL error|NCCL failure|nccl[A-Z][A-Za-z]{1,20}(?:Error|Usage| failed)|NCCL_ERROR_",
        "NCCL failed",
        "Set NCCL_DEBUG=INFO in `env_vars` for the details. Between pods, check NCCL_SOCKET_IFNAME, "
        "`pod.rdma` and any NetworkPolicy.",
    ),
    KnownError(
        r"CUDA error|CUDA_ERROR_|cudaError[A-Z]|CUDNN_STATUS_|CUBLAS_STATUS_",
        "a CUDA call failed",
        "CUDA reports errors late. Set CUDA_LAUNCH_BLOCKING=1 in `env_vars` to find the call at fault.",
    ),
    KnownError(r"MemoryError|std::bad_alloc|Cannot allocate memory", "memory ran out", MORE_MEMORY),
    KnownError(
        r"PytorchStreamWriter failed writing|file write failed",
        "a file could not be written, most likely to a full disk",
        "Write checkpoints to a volume from `mounts`, and check that it has room.",
    ),
    KnownError(
        r"No space left on device|Disk quota exceeded",
        "a disk is full",
        "Write large files to a volume from `mounts`, and check that it has room.",
    ),
    KnownError(
        r"No module named",
        "a Python module is missing",
        "Name it in `requirements`, or install it in the image. Ship modules of your own with `code` or "
        "`files`.",
    ),
    KnownError(
        r"error while loading shared libraries|cannot open shared object file",
        "a shared library is missing",
        f"Install it in the image, or add its folder to LD_LIBRARY_PATH in `env_vars`. {_ENTRY_POINT}",
    ),
    KnownError(
        r"[Ee]xec format error",
        "the program was built for another processor",
        "Build the image for the nodes' architecture, or pick nodes with `pod.node_selector`.",
    ),
    KnownError(
        r"Temporary failure in name resolution|Name or service not known",
        "a host name did not resolve",
        "Check the name, the cluster's DNS, and that no NetworkPolicy blocks port 53.",
    ),
)
"""Looked for in the last output of whatever failed."""

_MISSING = r"(?:: (?:command )?not found|: No such file or directory|\W{1,3} executable file not found)"

LAUNCH = (
    KnownError(
        r"airflow-mpi: the requirements could not be installed|no Python on PATH to install",
        "pip failed",
        "Check `requirements`, and that the image has pip. PIP_INDEX_URL and PIP_FIND_LINKS in `env_vars` "
        "say "
        "where it looks.",
    ),
    KnownError(
        r"no Python 3\.8 or later in the image",
        "the image has no Python",
        'Add Python 3.8 or later to the image, outside any volume. An MPI job can use `transport="ssh"` '
        "instead.",
    ),
    KnownError(
        r"has no login shell, and sshd needs one",
        "sshd would refuse the pod's user",
        f"Run as a user with a shell. {_USE_THE_AGENT}",
    ),
    KnownError(
        r"sshd needs the capabilities",
        "sshd lacks a capability",
        "Add SYS_CHROOT, SETUID and SETGID in `pod.container_security_context`, or run as another user "
        f"than root. {_USE_THE_AGENT}",
    ),
    KnownError(
        r"airflow-mpi: setup ended with exit code",
        "`setup` did not run to its end",
        "`setup` runs in every pod, stops at the first command that fails, and must not call `exit`.",
    ),
    KnownError(
        r"is not in the image's /etc/passwd",
        "OpenSSH does not know the pod's user",
        f"Add the user to the image, or run as one that it has (`pod.security_context`). {_USE_THE_AGENT}",
    ),
    KnownError(
        rf"sshd{_MISSING}|no sshd",
        "the image has no sshd",
        f"Install OpenSSH's server and client in the image (Debian: openssh-server). {_USE_THE_AGENT}",
    ),
    KnownError(
        rf"\bssh{_MISSING}|plm_rsh_agent: |no ssh in the image",
        "the image has no ssh client",
        "Install OpenSSH's client in the image (Debian: openssh-client).",
    ),
    KnownError(
        rf"(?:mpirun|mpiexec|orted|prted|hydra_pmi_proxy){_MISSING}",
        "MPI is not on the image's PATH",
        f"Install MPI in the image, or put its folder on PATH in `setup`. {_ENTRY_POINT}",
    ),
    KnownError(
        r"There are not enough slots available|All nodes which are allocated for this job are already filled",
        "mpirun was asked for more ranks than there are slots",
        "Use `-np $AIRFLOW_MPI_NP`, or raise `workers` or `slots_per_worker`.",
    ),
    KnownError(
        r"has detected an attempt to run as root",
        "Open MPI refuses to run as root",
        "Add `--allow-run-as-root` to the mpirun line, or run as another user.",
    ),
    KnownError(
        r"Error: unknown option|unrecognized argument \w|An unrecognized option was included",
        "mpirun does not know one of its options",
        "Check `mpirun_args`, and that `mpi_implementation` names the MPI that is in the image.",
    ),
    KnownError(
        r"Could not resolve hostname|unable to get host address",
        "a pod's name did not resolve",
        "Check that the workers are running, that the cluster's DNS works, and that no NetworkPolicy blocks "
        "port 53.",
    ),
    KnownError(
        r"Permission denied \(publickey|Host key verification failed|No user exists for uid",
        "the SSH login to a worker failed",
        "Run launcher and workers as the same user, with a passwd entry and a shell. With an sshd of your "
        "own, check `ssh.home`.",
    ),
    KnownError(
        r"ssh: connect to host|kex_exchange_identification",
        "a worker's sshd could not be reached",
        "Check `ssh.port`, and that no NetworkPolicy or service mesh blocks traffic between the job's pods.",
    ),
    KnownError(
        r"(?:ORTE|PRTE) (?:has lost communication|was unable to reliably start|does not know how to route)"
        r"|daemon has unexpectedly failed|Launch proxy failed|airflow-mpi: lost worker",
        "mpirun lost contact with a worker",
        "Check that launcher and workers have the same MPI version, and all ports open between them.",
    ),
    KnownError(
        r"unable to find the specified executable|could not access\s(?:or execute )|execvp error on file"
        r"|: (?:command )?not found(?:\n|$)|executable file not found|can't open file",
        "the program was not found",
        "Check `command` and `working_dir`, and that the image, `files` or `code` puts the program there.",
    ),
    KnownError(
        r'exiting improperly|without calling\s"finalize"',
        "a rank left without calling MPI_Finalize",
        "Have every rank call MPI_Init and MPI_Finalize.",
    ),
)
"""Looked for when no exception explains the failure."""

CLUSTER = (
    KnownError(
        r"InvalidImageName|invalid reference format",
        "the image's name is not valid",
        "Write `image` as registry/name:tag, in lower case.",
    ),
    KnownError(
        r"ErrImage|ImagePullBackOff|[Ff]ailed to pull|Back-off pulling",
        "the image cannot be pulled",
        "Check the name and tag in `image`. A private registry needs `pod.image_pull_secrets`.",
    ),
    KnownError(
        r"exceeded quota",
        "the namespace's quota is used up",
        "Ask for less, run fewer jobs at once (an Airflow pool), or have the ResourceQuota raised.",
    ),
    KnownError(
        r"failed quota",
        "the namespace's quota demands requests or limits",
        "Set `resources_per_worker`, and `resources` on the launcher.",
    ),
    KnownError(
        r" usage per (?:Container|Pod) is |limit to request ratio",
        "the namespace's LimitRange forbids these resources",
        "Keep `resources_per_worker`, and `resources` on the launcher, within `kubectl describe limitrange`.",
    ),
    KnownError(
        r"any security context constraint",
        "no security context constraint allows the pod",
        "Drop what the message names from `pod`, or use a service account that is allowed it.",
    ),
    KnownError(
        r"denied the request|denied request",
        "an admission policy forbids the pod",
        "Give the job what the message asks for, with `labels`, `annotations` or `pod`.",
    ),
    KnownError(
        r"violates PodSecurity",
        "the namespace's Pod Security level forbids the pod",
        "Use a non-root image, and set `pod.security_context` and `pod.container_security_context`.",
    ),
    KnownError(
        r'persistentvolumeclaim "[^"]{1,253}" not found|unbound immediate PersistentVolumeClaims',
        "a PersistentVolumeClaim is missing or unbound",
        "Create the claim in the job's namespace, or correct its name in `mounts`.",
    ),
    KnownError(
        r"Multi-Attach error|ReadWriteOncePod access mode",
        "a volume is still attached to another node or pod",
        "Pods on several nodes need a ReadWriteMany volume. A dead node lets its volumes go once it is "
        "deleted, or has the taint node.kubernetes.io/out-of-service.",
    ),
    KnownError(
        r"""(?:secret|configmap)s? "[^"]{1,253}" not found|couldn't find key""",
        "a Secret or ConfigMap, or one of its keys, is missing",
        "Create it in the job's namespace, or correct its name in `env_vars`, `mounts` or `pod.env_from`.",
    ),
    KnownError(
        r"no PriorityClass with name",
        "the PriorityClass does not exist",
        "Use a name from `kubectl get priorityclass`.",
    ),
    KnownError(
        r'serviceaccount "[^"]{1,253}" not found',
        "the service account does not exist",
        "Create it in the job's namespace, or correct `pod.service_account_name`.",
    ),
    KnownError(
        r"Insufficient [\w.-]{1,60}/gpu",
        "no node has the GPUs free",
        "Ask for fewer GPUs per worker, or raise `time_limits.start` to wait for nodes.",
    ),
    KnownError(
        r"Insufficient \w|Too many pods",
        "no node has room",
        "Lower `resources_per_worker`, or raise `time_limits.start` to wait for nodes.",
    ),
    KnownError(
        r"didn't match Pod's node affinity|didn't match pod (?:anti-)?affinity|untolerated taint",
        "no node suits the pod",
        "Compare `pod.node_selector`, `pod.affinity` and `pod.tolerations` with the nodes.",
    ),
    KnownError(
        r"Multi-Attach error",
        "a volume is in use on another node",
        "Pods on several nodes need a ReadWriteMany or ReadOnlyMany volume.",
    ),
    KnownError(
        r"low on resource: memory",
        "the node ran short of memory",
        "Request the memory that the job really uses, in `resources_per_worker`.",
    ),
    KnownError(
        r"low on resource: ephemeral-storage|ephemeral local storage usage exceeds"
        r"|local ephemeral storage limit|EmptyDir volume",
        "local disk space ran out",
        "Write large files to a volume from `mounts`, or request `ephemeral-storage`.",
    ),
)
"""Looked for in what the cluster says about a job that did not get to run, or was taken away."""

CAUSE_ADVICE = {
    Cause.DISRUPTION: "Save checkpoints under AIRFLOW_MPI_JOB_ID, so that a restart resumes. "
    "`max_restarts` sets how many restarts there are.",
    Cause.QUEUED_TIMEOUT: "Check the queue's quota and that it exists, or raise `time_limits.queued`.",
    Cause.START_TIMEOUT: "If the job only needs longer to start, raise `time_limits.start`.",
    Cause.RUN_TIMEOUT: "If the job only needs longer, raise `time_limits.run`.",
    Cause.STALL_TIMEOUT: "Check that every rank makes the same collective calls. If the program is only "
    "quiet, print progress or raise `time_limits.stall`.",
    Cause.DEADLINE: "If the job only needs longer, raise the task's `execution_timeout`.",
}
