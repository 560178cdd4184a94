"""Splits a case list for the slow devices: a quick share for `make test`, and the rest."""

import pytest

STEP = 11  # It divides no loop over types or layouts.

quick_or_rest = pytest.mark.parametrize(
    "quick", [True, pytest.param(False, marks=pytest.mark.full)]
)


def share_of(spec, quick, small_bytes):
    def is_quick(index, case):
        return index % STEP == 0 and sum(b.nbytes for b in case.build()[0].buffers) <= small_bytes

    cases = [case for index, case in enumerate(spec.cases()) if is_quick(index, case) == quick]
    assert cases
    return cases
