"""The kinds of job. No other code asks which one it has: it reads the attributes of `Framework`."""

from airflow_mpi_provider.frameworks.base import Framework
from airflow_mpi_provider.frameworks.chainer import Chainer
from airflow_mpi_provider.frameworks.mpi import MPI
from airflow_mpi_provider.frameworks.mxnet import MXNet
from airflow_mpi_provider.frameworks.pytorch import PyTorch

FRAMEWORKS: dict[str, Framework] = {each.name: each for each in (MPI(), PyTorch(), Chainer(), MXNet())}
