# Sourced after `setup`: installs `requirements`, and makes `code` a checkout. It has the user's PATH.
. "$am_home/settings.sh"
am_python=$(command -v python3 || command -v python || true)
if [ -n "${AIRFLOW_MPI_REQUIREMENTS-}" ]; then
    [ -n "$am_python" ] || { echo "airflow-mpi: no Python on PATH to install the requirements for" >&2; exit 1; }
    am_packages=$("$am_python" "$am_home/prepare.py" install "$AIRFLOW_MPI_REQUIREMENTS" "$am_run/requirements")
    am_python=$am_run/requirements/bin/python
    export PATH="$am_run/requirements/bin:$PATH" PYTHONPATH="$am_packages${PYTHONPATH:+:$PYTHONPATH}"
fi
if [ -d "$am_code_folder" ]; then
    if [ -n "$am_python" ] && "$am_python" "$am_home/prepare.py" hides-nothing "$am_code_folder" 2>/dev/null; then
        export PYTHONPATH="${PYTHONPATH:+$PYTHONPATH:}$am_code_folder"
    fi
    if [ -n "$am_code_script" ] && [ ! -e "$am_code_script" ] && [ -e "$am_code_folder/$am_code_script" ]; then
        cd "$am_code_folder"
    elif [ -n "$am_code_links" ]; then
        # ln passes over the entries that exist there already.
        PATH=/usr/bin:/bin:$PATH ln -s "$am_code_folder"/* "${am_code_folder%/code}/" 2>/dev/null || true
    fi
fi
