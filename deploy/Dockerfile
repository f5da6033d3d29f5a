# The demo image, for clusters other than the sandbox:
#   docker build -t airflow-mpi-demo:dev deploy && kind load docker-image airflow-mpi-demo:dev
FROM debian:bookworm-slim

# The provider brings the SSH configuration and keys, so the packages' own are removed.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        openmpi-bin openssh-client openssh-server procps python-is-python3 python3-mpi4py python3-numpy \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* /etc/ssh/ssh_config /etc/ssh/sshd_config \
    && mkdir -p /run/sshd \
    # sshd refuses an account whose password is locked; "*" matches no password but is not a lock.
    && useradd --uid 1000 --create-home --shell /bin/bash --password '*' mpiuser

ENV FROM_IMAGE=yes
