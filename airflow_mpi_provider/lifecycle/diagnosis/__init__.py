"""Why a job did not succeed, read from the cluster's state and the job's last output.

`transcript` says who printed each line. `endings` and `tracebacks` find the failures in it, `culprit` picks
the first, `symptoms` holds the causes that we recognise, and `report` puts it into words.
"""

from airflow_mpi_provider.lifecycle.diagnosis.report import diagnose

__all__ = ["diagnose"]
