#!/bin/sh
# Prints the workers that the launcher has reached and not lost, for elastic programs.
for file in /run/airflow-mpi/ready/*; do
    [ ! -e "$file" ] || [ -e "/run/airflow-mpi/drained/${file##*/}" ] || echo "${file##*/}"
done
