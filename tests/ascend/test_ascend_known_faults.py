"""The inputs that have broken other libraries, with Ferrule's functions sent to the double."""

import inspect
from functools import partial

import pytest

import ferrule
from ferrule._specs import SPECS
from test_known_faults import (  # noqa: F401
    test_a_lane_that_sees_only_minus_infinity,
    test_a_repeated_slot_stays_inside_it,
    test_cache_rows_of_every_alignment,
    test_finite_stand_in_for_minus_infinity,
    test_layer_norm_of_values_far_from_zero,
    test_padded_batch,
    test_sliced_heads,
    test_stores_round_to_nearest_even,
    test_style_flag,
    test_the_sum_is_rounded_at_each_step,
)


@pytest.fixture(autouse=True)
def _on_the_double(monkeypatch, runner, execute):
    def call(name, signature, *arguments, **options):
        return execute(SPECS[name], signature.bind(*arguments, **options).arguments)

    for name in SPECS:
        signature = inspect.signature(getattr(ferrule, name))
        sent = partial(call, name, signature)
        sent.__signature__ = signature
        monkeypatch.setattr(ferrule, name, sent)
    yield
    assert int(runner.notes["launches"]) > 0
