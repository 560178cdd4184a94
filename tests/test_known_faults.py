"""Inputs that have broken other libraries, with the right values written out.

The case lists cover the rest: every width to 1100, each threshold, and 70,000 along each axis.
"""

import mmap

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import ferrule
from ferrule._specs.rotary_embedding import cos_sin_table

pytestmark = pytest.mark.usefixtures("_each_target")
each_type = pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
rng = np.random.default_rng(0)
FAR = 2**32 + 1024


def far_apart(shape, axis=0):
    """Return f16 zeros whose two slices along `axis` lie more than 2^32 elements apart."""
    pages = mmap.mmap(
        -1, 2 * FAR + 2**20, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000
    )  # NORESERVE
    strides = list(np.empty(shape, np.float16).strides)
    strides[axis] = 2 * FAR
    return as_strided(np.frombuffer(pages, np.float16), shape, strides)


@pytest.mark.parametrize("axis", [0, 1, 2, 3])
@pytest.mark.parametrize("heads", [2, 40])
def test_attention_offsets_past_32_bits(axis, heads):
    cache, query = far_apart((2, 2, 2, 2), axis), far_apart((2, heads, 2))
    cache[1, 1] = [4, 8]
    out = ferrule.paged_attention(query, cache, cache, np.array([[0, 1], [1, 0]]), np.array([4, 2]))
    assert_array_equal(out, np.broadcast_to([[[1, 2]], [[2, 4]]], out.shape))


@pytest.mark.parametrize("axis", [0, 1])
def test_layer_offsets_past_32_bits(axis):
    x, other, out = (far_apart((2, 2), axis) for _ in range(3))
    x[...] = [[20, 2], [30, 40]]
    assert_array_equal(ferrule.linear(x, x, out=out), [[404, 680], [680, 2500]])
    assert_array_equal(ferrule.linear(np.ones((40, 2), np.float16), x)[-1], [22, 70])
    assert_array_equal(ferrule.silu_and_mul(x), [[40], [1200]])
    assert_array_equal(ferrule.sample(x, 0), [0, 1])
    ferrule.fused_add_rms_norm(x, other)
    assert_array_equal(other, [[20, 2], [30, 40]])


def test_softmax_offsets_past_32_bits():
    x = far_apart((2, 1024))
    assert_array_equal(ferrule.softmax(x, out=x), 1 / 1024)
    assert_array_equal(ferrule.softmax(x, 0, out=x), 0.5)
    assert_array_equal(ferrule.softmax(x.T, -1), 0.5)
    assert_array_equal(ferrule.causal_softmax(x, out=x)[1], 1 / 1024)
    mask = far_apart((2, 1024))
    mask[1, 1:] = -np.inf
    assert ferrule.softmax_dropout(x, 0, mask=mask, inplace=True)[1, 0] == 1


@pytest.mark.parametrize("axis", [0, 1])
def test_rotary_and_cache_offsets_past_32_bits(axis):
    query, table = far_apart((2, 2, 2), axis), far_apart((2, 2))
    query[...], table[1] = [1, 2], [0, 1]
    ferrule.rotary_embedding(np.array([1, 1]), query, None, 2, table, True)
    assert_array_equal(query, np.broadcast_to([-2, 1], (2, 2, 2)))

    keys, values = far_apart((2, 2, 2, 2), axis), far_apart((2, 2, 2, 2), axis + 2)
    ferrule.reshape_and_cache_flash(query, query, keys, values, np.array([0, 3]))
    assert_array_equal([keys[1, 1], values[1, 1]], query)


@pytest.mark.full
def test_more_than_2_to_the_31_elements():
    x = np.zeros((2097153, 1024), np.float16)
    ferrule.softmax(x, out=x)
    assert_array_equal(x[[0, 2**20, -1]], 1 / 1024)


@each_type
@pytest.mark.parametrize("place", [0, 1, 15, 16, 2047, 2048, 17777, 32000])
def test_a_lane_that_sees_only_minus_infinity(dtype, place):
    x = np.full(32001, -np.inf, dtype)
    x[place] = 0
    one_hot = np.arange(32001) == place
    assert_array_equal(ferrule.softmax(x), one_hot)
    assert_array_equal(ferrule.softmax_dropout(x, 0), one_hot)
    assert_array_equal(ferrule.causal_softmax(x[None])[0], one_hot)
    assert_array_equal(ferrule.softmax(np.tile(x[:, None], 40), 0)[:, -1], one_hot)


@pytest.mark.parametrize("padding", [-3e4, -1e5, -1e9])
def test_finite_stand_in_for_minus_infinity(padding):
    scores = np.full((1, 2), padding, np.float32)
    assert_array_equal(ferrule.softmax(scores), 0.5)
    assert_array_equal(ferrule.causal_softmax(scores), 0.5)
    assert_array_equal(ferrule.softmax_dropout(np.zeros((1, 2), np.float16), 0, mask=scores), 0.5)


def test_the_sum_is_rounded_at_each_step():
    x, mask, bias = np.float32([[0, 3], [-1e9, -1e9], [1e9, 1e9]])
    assert_array_equal(ferrule.softmax_dropout(x, 0, mask=mask, bias=bias), 0.5)


@pytest.mark.parametrize("operator", [ferrule.softmax, ferrule.causal_softmax])
def test_output_strides(operator):
    x = rng.standard_normal((4, 6), np.float32)
    assert_array_equal(operator(x, out=np.zeros((6, 4), np.float32).T), operator(x))


@each_type
def test_sliced_heads(dtype):
    whole = rng.standard_normal((4, 2, 192)).astype(dtype)
    before, key = whole.copy(), whole[..., 128:].copy()
    table = cos_sin_table(16, 64).astype(dtype)
    ferrule.rotary_embedding(np.arange(1, 5), whole[..., 128:], key, 64, table, True)
    assert_array_equal(whole[..., :128], before[..., :128])
    assert_array_equal(whole[..., 128:], key)
    assert not np.array_equal(key, before[..., 128:])


def test_cache_rows_of_every_alignment():
    key, value = rng.standard_normal((2, 18, 1, 46)).astype(bfloat16)
    keys, values = np.zeros((2, 2, 9, 1, 46), bfloat16)
    ferrule.reshape_and_cache_flash(key, value, keys, values, np.arange(18))
    assert (keys.tobytes(), values.tobytes()) == (key.tobytes(), value.tobytes())


def test_padded_batch():
    key = np.arange(1, 9, dtype=np.float32).reshape(8, 1, 1)
    keys, values = np.zeros((2, 2, 4, 1, 1), np.float32)
    ferrule.reshape_and_cache_flash(key, -key, keys, values, np.array([0, -1, 5]))
    assert_array_equal(keys.ravel(), [1, 0, 0, 0, 0, 3, 0, 0])
    assert_array_equal(values, -keys)


def test_a_repeated_slot_stays_inside_it():
    key = np.ones((5000, 2, 64), np.float32)
    keys, values = np.zeros((2, 1, 3, 2, 64), np.float32)
    ferrule.reshape_and_cache_flash(key, key, keys, values, np.ones(5000, np.int32))
    assert_array_equal(keys.mean((0, 2, 3)), [0, 1, 0])


@each_type
@pytest.mark.parametrize(("is_neox", "turned"), [(False, [-2, 1, -4, 3]), (True, [-3, -4, 1, 2])])
def test_style_flag(dtype, is_neox, turned):
    query, table = np.array([[1, 2, 3, 4]], dtype), np.array([[0, 0, 1, 1]], dtype)
    ferrule.rotary_embedding(np.array([0]), query, None, 4, table, is_neox)
    assert_array_equal(query[0], turned)
    ferrule.rotary_embedding(np.array([0]), query, None, 4, table, is_neox, inverse=True)
    assert_array_equal(query[0], [1, 2, 3, 4])


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("is_neox", [True, False])
def test_stores_round_to_nearest_even(dtype, is_neox):
    """With sines of 0 and a query of 1, the result is the f32 cosine, rounded."""
    ties = np.arange(2**16, dtype=np.uint32)[:, None] << 16 | np.uint32(
        [0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001]
    )
    cosines = ties.view(np.float32).reshape(-1, 40)
    cosines = cosines[(np.isfinite(cosines) & (np.abs(cosines) > 2.0**-126)).all(1)]
    query = np.ones((len(cosines), 80), dtype)
    table = np.hstack([cosines, np.zeros_like(cosines)])
    ferrule.rotary_embedding(np.arange(len(table)), query, None, 80, table, is_neox)
    with np.errstate(over="ignore"):
        assert_array_equal(query[:, :40] if is_neox else query[:, ::2], cosines.astype(dtype))


@each_type
@pytest.mark.parametrize(
    ("name", "codes"), [("fp8", [0x38, 0x7E, 0xFE, 0x7F]), ("fp8_e5m2", [0x3C, 0x60, 0xFB, 0x7F])]
)
@pytest.mark.parametrize("scale", [np.float32([2]), np.float32(2), 2.0])
def test_fp8_scale_and_clamp(dtype, name, codes, scale):
    key = np.array([[[2, 1000, -np.inf, np.nan]]], dtype)
    keys, values = np.zeros((2, 1, 1, 1, 4), np.uint8)
    ferrule.reshape_and_cache_flash(key, key, keys, values, np.array([0]), name, scale, scale)
    assert keys.ravel().tolist() == values.ravel().tolist() == codes


def test_layer_norm_of_values_far_from_zero():
    x = np.tile(np.float32([1233.75, 1234.25]), 128)
    np.testing.assert_allclose(ferrule.layer_norm(x), np.tile([-0.99992, 0.99992], 128), rtol=1e-6)


def test_hidden_columns_have_no_effect():
    x = np.where(np.tri(3, 4, 1), 0, np.nan)
    assert_array_equal(ferrule.causal_softmax(x)[0], [0.5, 0.5, 0, 0])
    assert_array_equal(ferrule.causal_softmax(np.zeros((3, 1))), [[0], [0], [1]])
