"""Amounts in words for people."""

from __future__ import annotations


def size(count: float) -> str:
    """A number of bytes, in the units of Kubernetes.

    >>> size(0), size(300 * 2**20), size(1.5 * 2**30), size(640 * 2**30)
    ('0Mi', '300Mi', '1.5Gi', '640Gi')
    """
    if count < 2**30:
        return f"{count / 2**20:.0f}Mi"
    return f"{round(count / 2**30, 1):g}Gi"
