"""Why a job did not succeed, read from the cluster's state and the job's last output.

`rank_output` says who printed each line. `rank_exits` and `tracebacks` find the failures in it, `culprit`
picks the first, `known_errors` holds the causes that we recognise, and `report` puts it into words.
"""
