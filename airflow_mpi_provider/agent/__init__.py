"""What supervises ranks inside the pods. See docs/agent.md.

These files travel in the job's ConfigMap and run on the image's Python, so they keep to the standard library
of Python 3.8, and import one another by relative names.
"""
