"""Where a value stands within a task's parameters."""

ValuePath = tuple[str | int, ...]


def written(path: ValuePath) -> str:
    """The path as errors show it.

    >>> written(("pod", "tolerations", 0, "key"))
    'pod.tolerations[0].key'
    """
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
