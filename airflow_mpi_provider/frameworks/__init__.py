"""The kinds of job. Each is one module with a spec and a launch plan, and knows no back end."""

from airflow_mpi_provider.frameworks.base import Framework
from airflow_mpi_provider.frameworks.chainer import CHAINER
from airflow_mpi_provider.frameworks.mpi import MPI
from airflow_mpi_provider.frameworks.mxnet import MXNET
from airflow_mpi_provider.frameworks.pytorch import PYTORCH

FRAMEWORKS: dict[str, Framework] = {each.name: each for each in (MPI, PYTORCH, CHAINER, MXNET)}
