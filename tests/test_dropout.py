"""Dropout as a distribution. Each bound is five standard deviations."""

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from numpy.testing import assert_allclose, assert_array_equal

import ferrule
from ferrule._specs.philox import philox

SHAPE = (4, 8, 250, 251)


def kept(p=0.3, shape=SHAPE, **options):
    return ferrule.softmax_dropout(np.zeros(shape, np.float32), p, **options) != 0


def assert_independent(a, b):
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 5 / np.sqrt(a.size)


def test_the_reference_generator_is_philox():
    # Known answers published with Random123, for counters of zeros and of the digits of pi.
    assert philox(0, 0, np.uint64([0])).tolist() == [
        [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    ]
    block = philox(0x299F31D0_A4093822, 0x03707344_13198A2E, np.uint64([0x85A308D3_243F6A88]))
    assert block.tolist() == [[0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]]


@pytest.mark.usefixtures("_each_target")
@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9, 0.999])
def test_keep_rate_and_scale(p):
    result = ferrule.softmax_dropout(np.zeros(SHAPE, np.float32), p, seed=1)
    assert abs(np.mean(result == 0) - p) < 5 * np.sqrt(p * (1 - p) / result.size)
    assert_allclose(result[result != 0], 1 / SHAPE[-1] / (1 - p), rtol=1e-6)


def test_a_rate_finer_than_the_short_draw():
    # Sixteen bits alone would drop none of these, or four times too many.
    drops = sum(np.sum(~kept(2**-18, (4096, 4096), seed=seed)) for seed in range(8))
    assert abs(drops - 512) < 5 * np.sqrt(512)


@pytest.mark.parametrize("axis", range(4))
def test_independent_along_each_axis(axis):
    mask = np.moveaxis(kept(seed=2), axis, 0)
    for lag in (1, 2, 3, 8, 16, 64):
        if lag < len(mask):
            assert_independent(mask[:-lag], mask[lag:])
    # Every index has the same rate, and the rates spread as chance would spread them.
    scores = (mask.reshape(len(mask), -1).mean(1) - 0.7) / np.sqrt(0.21 / mask[0].size)
    assert abs(np.sum(scores**2) - len(mask)) < 5 * np.sqrt(2 * len(mask))


@pytest.mark.parametrize(
    "other", [{"seed": 4}, {"seed": 3 + 2**32}, {"offset": 1}, {"offset": 2**32}]
)
def test_seeds_and_offsets_are_independent(other):
    first, second = kept(seed=3).ravel(), kept(**{"seed": 3} | other).ravel()
    assert_independent(first, second)
    assert_independent(first[8:], second[:-8])  # An offset is not a shift of one stream.


def test_calls_without_a_seed_differ():
    assert np.mean(kept() != kept()) > 0.4


def test_the_mask_follows_the_logical_index_alone():
    mask = kept(seed=5)
    assert_array_equal(kept(shape=(mask.size,), seed=5), mask.ravel())
    for x in (np.zeros(SHAPE[::-1], np.float16).T, np.broadcast_to(0.0, SHAPE)):
        assert_array_equal(ferrule.softmax_dropout(x, 0.3, seed=5) != 0, mask)


def test_pytorchs_generator_seeds_its_tensors():
    x = torch.zeros(SHAPE)
    torch.manual_seed(0)
    first, second = (ferrule.softmax_dropout(x, 0.3) for _ in range(2))
    assert_independent(first.numpy(), second.numpy())
    # Recomputation, as in activation checkpointing, restores the generator and expects the mask.
    torch.manual_seed(0)
    with torch.random.fork_rng(devices=[]):
        assert torch.equal(ferrule.softmax_dropout(x, 0.3), first)
    assert torch.equal(ferrule.softmax_dropout(x, 0.3), first)


def test_the_same_mask_under_checkpointing():
    masks = []

    def layer(weight):
        masks.append(ferrule.softmax_dropout(torch.zeros(50, 50), 0.5))
        return (weight * masks[-1]).sin()

    weight = torch.ones(50, 50, requires_grad=True)
    torch.utils.checkpoint.checkpoint(layer, weight, use_reentrant=False).sum().backward()
    forward, recomputed = masks
    assert torch.equal(forward, recomputed)


@pytest.mark.parametrize(
    "options", [{"dropout_prob": 0}, {"dropout_prob": 1}, {"is_training": False}, {"seed": 1}]
)
def test_a_call_that_needs_no_randomness_draws_none(options):
    state = torch.get_rng_state()
    ferrule.softmax_dropout(torch.zeros(4, 4), **{"dropout_prob": 0.5} | options)
    assert torch.equal(torch.get_rng_state(), state)
