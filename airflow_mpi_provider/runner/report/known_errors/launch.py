"""Errors that keep a program from starting: those of our own scripts, SSH and mpirun."""

from airflow_mpi_provider.runner.report.known_errors.advice import ENTRY_POINT
from airflow_mpi_provider.runner.report.known_errors.matching import KnownError

_USE_THE_AGENT = (
    'Or do without SSH: in an image with Python 3.8 or later, `transport="agent"` needs no sshd, user or '
    "capability."
)
_MISSING = r"(?:: (?:command )?not found|: No such file or directory|\W{1,3} executable file not found)"

LAUNCH = (
    KnownError(
        r"airflow-mpi: the requirements could not be installed: there is no ",
        "`requirements` names a path that the pod lacks",
        "A relative path is looked for in the code's folder and in the working folder. Check its spelling, "
        "and that the file is committed, or is not left out by .gitignore.",
    ),
    KnownError(
        r"airflow-mpi: the requirements could not be installed|no Python on PATH to install",
        "pip failed",
        "Check `requirements`, and that the image has pip. PIP_INDEX_URL and PIP_FIND_LINKS in `env_vars` "
        "say where it looks.",
    ),
    KnownError(
        r"airflow-mpi: the archive \S{1,80} in the store is not the code",
        "the code in the store has been changed or damaged",
        "Delete that archive in the store. The next try uploads it again.",
    ),
    KnownError(
        r"airflow-mpi: the store (?:of the code cannot be reached|answered \d{3} to .{0,40}code[.,])",
        "the pod cannot get its code from the store",
        "Check that pods reach the address in the store's connection, and that the connection may read the "
        'bucket from there. For S3, add "config_kwargs": {"signature_version": "s3v4"} to its extra.',
    ),
    KnownError(
        r"airflow-mpi: no [\w, ]{1,30} in the image: .{0,60}code\.image",
        "the image lacks a program for fetching the code",
        "Name an image that has it in `code.image`.",
    ),
    KnownError(
        r"airflow-mpi: user \d{1,10} (?:cannot write to|may not enter) .{0,700}volume of checkpoints",
        "the pod's user cannot write to the volume of `checkpoints`",
        "Give the user a group that may write there, as with `fsGroup` in `pod.security_context`, or name a "
        "folder that it owns in `checkpoints.sub_path`.",
    ),
    KnownError(
        r"airflow-mpi: this node lacks .{0,700}the folder for /previous",
        "the last run's checkpoints are not on this node",
        "Use a claim, or a `host_path` that all nodes share. If you have deleted that folder and want to go "
        "on without it, make an empty one in its place.",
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
        f"Install MPI in the image, or put its folder on PATH in `setup`. {ENTRY_POINT}",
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
