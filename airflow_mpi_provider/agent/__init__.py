"""What supervises a job's ranks, in its pods or as local processes. See docs/agent.md.

These files travel in the job's ConfigMap and run on the image's Python. So they keep to the standard library
of Python 3.8, and import one another by relative names.

The modules at this level reach processes and the network only through `host.Host`, which `system`
implements. `output` reads what programs print, and Airflow uses it too.
"""
