"""Which combinations `make test` runs."""

import pytest


def usually(chosen, among):
    """All the cases, as parameters. Those not ``chosen`` run only in `make test-all`."""
    assert all(case in among for case in chosen)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]), marks=() if case in chosen else pytest.mark.matrix
        )
        for case in among
    ]
