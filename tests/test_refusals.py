"""Bad input gets the right error, in words that name the cause, before anything is written."""

from itertools import islice, permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import float8_e4m3fn, float8_e5m2
from numpy.lib.stride_tricks import as_strided

import ferrule
from ferrule._specs import SPECS


def array(*shape, dtype=np.float32):
    return np.random.default_rng(0).uniform(1, 2, shape).astype(dtype)


def good_arguments(name):
    caches = {"key_cache": array(2, 4, 2, 8), "value_cache": array(2, 4, 2, 8)}
    return {
        "fused_add_rms_norm": {"x": array(4, 6), "residual": array(4, 6), "weight": array(6)},
        "gelu_and_mul": {"x": array(4, 6), "out": array(4, 3)},
        "linear": {"x": array(4, 6), "weight": array(5, 6), "bias": array(5), "out": array(4, 5)},
        "sample": {"logits": array(3, 6), "seed": 1, "out": np.full(3, -1)},
        "rope_and_cache": {
            "positions": np.array([3, 0, 15]),
            "query": array(3, 4, 8),
            "key": array(3, 16),
            "value": array(3, 2, 8),
            "cos_sin_cache": array(16, 8),
            "is_neox": True,
            "slot_mapping": np.array([1, -1, 7]),
            **caches,
        },
        "paged_attention": {
            "query": array(3, 4, 8),
            "block_table": np.array([[1, 0], [0, -1]]),
            "seq_lens": np.array([5, 4]),
            "cu_seqlens_q": np.array([0, 1, 3]),
            "out": array(3, 4, 8),
            **caches,
        },
        "softmax": {"x": array(4, 6), "out": array(4, 6)},
        "causal_softmax": {"x": array(4, 6), "out": array(4, 6)},
        "softmax_dropout": {"input": array(4, 6), "dropout_prob": 0.1, "inplace": True, "seed": 1},
        "layer_norm": {"x": array(4, 6), "weight": array(6), "bias": array(6), "out": array(4, 6)},
        "rms_norm_backward": {
            "grad_out": array(4, 6),
            "x": array(4, 6),
            "out": array(4, 6),
            "grad_weight": array(6),
        },
        "softmax_dropout_backward": {
            "grad_out": array(4, 6),
            "probabilities": array(4, 6),
            "dropout_prob": 0.1,
            "seed": 1,
            "out": array(4, 6),
            "grad_bias": array(6),
        },
        "rotary_embedding": {
            "positions": np.array([3, 0, 15]),
            "query": array(3, 2, 8),
            "key": array(3, 8),
            "head_size": 8,
            "cos_sin_cache": array(16, 8),
            "is_neox": True,
        },
        "reshape_and_cache_flash": {
            "key": array(3, 2, 8),
            "value": array(3, 2, 8),
            "key_cache": array(2, 4, 2, 8),
            "value_cache": array(2, 4, 2, 8),
            "slot_mapping": np.array([1, -1, 7]),
        },
    }[name]


def fp8(dtype=np.uint8, **changes):
    caches = {name: array(2, 4, 2, 8, dtype=dtype) for name in ("key_cache", "value_cache")}
    return {"kv_cache_dtype": "fp8", **caches, **changes}


def shifted(first, second, *shape):
    buffer = array(np.prod(shape) + 1)
    return {first: buffer[:-1].reshape(shape), second: buffer[1:].reshape(shape)}


def same(first, second, *shape):
    return dict.fromkeys((first, second), array(*shape))


square = array(6, 6)
keys = array(2, 4, 2, 8)
REFUSALS = {
    "fused_add_rms_norm": [
        ({"residual": array(4, 5)}, ValueError, r"residual has shape \[4, 5\], expected \[4, 6\]"),
        ({"residual": array(4, 6, dtype="f2")}, TypeError, r"residual has type float16"),
        (same("x", "residual", 4, 6), ValueError, r"x overlaps residual"),
    ],
    "gelu_and_mul": [
        ({"x": array(4, 7)}, ValueError, r"x has shape \[4, 7\], expected \[..., 2 \* width\]"),
        ({"out": array(4, 6)}, ValueError, r"out has shape \[4, 6\], expected \[4, 3\]"),
        ({"approximate": "erf"}, ValueError, r"approximate is 'erf', expected 'none' or 'tanh'"),
        ({"x": square, "out": square[:, :3]}, ValueError, r"out overlaps x"),
    ],
    "linear": [
        (
            {"weight": array(6, 5)},
            ValueError,
            r"weight has shape \[6, 5\], expected \[out_features, 6\]",
        ),
        (
            {"weight": array(5, 6, dtype="f2")},
            TypeError,
            r"weight has type float16, expected float32",
        ),
        ({"bias": array(6)}, ValueError, r"bias has shape \[6\], expected \[5\]"),
        ({"out": array(5, 4)}, ValueError, r"out has shape \[5, 4\], expected \[4, 5\]"),
        (same("x", "out", 4, 6) | {"weight": square, "bias": None}, ValueError, r"out overlaps x"),
    ],
    "sample": [
        (
            {"logits": array(3, 0)},
            ValueError,
            r"logits has shape \[3, 0\], expected .* 1 to 8388608",
        ),
        (
            {"logits": array(3, 2) * np.float32([[1], [1], [np.nan]])},
            IndexError,
            r"logits has NaN in row 2",
        ),
        (
            {"logits": np.float32([[0, 1], [-np.inf, np.inf], [0, 0]])},
            IndexError,
            r"logits has no finite value in row 1",
        ),
        (
            {"logits": np.full((3, 2), -np.inf, "f4"), "temperature": 0},
            IndexError,
            r"logits has no finite value in row 0",
        ),
        ({"temperature": -1}, ValueError, r"temperature is -1, expected"),
        ({"temperature": np.array([1, 1, np.nan])}, ValueError, r"temperature is nan"),
        ({"top_k": -2}, ValueError, r"top_k is -2"),
        ({"top_k": array(3)}, TypeError, r"top_k has type float32"),
        ({"top_p": 1.5}, ValueError, r"top_p is 1.5"),
        ({"top_p": np.zeros(3)}, ValueError, r"top_p is 0"),
        (
            {"seed": np.arange(2)},
            ValueError,
            r"seed has shape \[2\], expected \[3\], one value a row",
        ),
    ],
    "rope_and_cache": [
        ({"positions": np.array([3, 0, 16])}, IndexError, r"positions has 16 for token 2"),
        ({"slot_mapping": np.array([1, 2, 8])}, IndexError, r"slot_mapping has 8 for token 2"),
        ({"key": array(3, 15)}, ValueError, r"key has shape \[3, 15\], expected \[tokens, 16\] or"),
        (same("key", "value", 3, 16), ValueError, r"key overlaps value"),
        ({"key_cache": keys, "query": keys[0, :3]}, ValueError, r"key_cache overlaps query"),
    ],
    "paged_attention": [
        ({"seq_lens": np.array([5, 5])}, IndexError, r"block_table has -1 at \[1, 1\]"),
        ({"block_table": np.array([[1, 2], [0, 0]])}, IndexError, r"block_table has 2 at \[0, 1\]"),
        ({"seq_lens": np.array([9, 4])}, IndexError, r"seq_lens has 9 for sequence 0"),
        ({"seq_lens": np.array([5, -1])}, IndexError, r"seq_lens has -1 for sequence 1"),
        ({"cu_seqlens_q": np.array([0, 2, 1])}, IndexError, r"cu_seqlens_q has 1 at 2"),
        ({"cu_seqlens_q": np.array([0, 1, 4])}, IndexError, r"cu_seqlens_q has 4 at 2"),
        ({"cu_seqlens_q": np.array([1, 2, 3])}, IndexError, r"cu_seqlens_q starts at 1"),
        (
            {"cu_seqlens_q": np.array([0, 3])},
            ValueError,
            r"cu_seqlens_q has shape \[2\], expected \[3\]",
        ),
        ({"cu_seqlens_q": None}, ValueError, r"query has shape .* one token for each"),
        ({"block_table": np.array([[1, 0]])}, ValueError, r"block_table has shape \[1, 2\]"),
        ({"query": array(3, 3, 8)}, ValueError, r"key_cache has shape .* a divisor of 3"),
        (
            {"value_cache": array(2, 4, 2, 257)},
            ValueError,
            r"value_cache has .* head size of 1 to 256",
        ),
        (fp8(kv_cache_dtype="auto"), TypeError, r"key_cache has type uint8, expected float32"),
        ({"window": -1}, ValueError, r"window is -1"),
        ({"softcap": -1.0}, ValueError, r"softcap is -1"),
        ({"scale": np.inf}, ValueError, r"scale is inf"),
        ({"alibi_slopes": array(2)}, ValueError, r"alibi_slopes has shape \[2\], expected \[4\]"),
        (same("query", "out", 3, 4, 8), ValueError, r"out overlaps query"),
    ],
    "layer_norm": [
        ({"x": array(4, 6, dtype=float), "out": None}, TypeError, r"x has type float64"),
        ({"x": array(), "out": None}, ValueError, r"x has shape \[\], expected \[..., width\]"),
        ({"weight": array(4)}, ValueError, r"weight has shape \[4\], expected \[6\]"),
        ({"bias": array(1, 6)}, ValueError, r"bias has shape \[1, 6\]"),
        ({"eps": -1.0}, ValueError, r"eps is -1"),
        ({"eps": float("nan")}, ValueError, r"eps is nan"),
        (shifted("x", "out", 4, 6), ValueError, r"out partly overlaps x"),
    ],
    "rms_norm_backward": [
        ({"grad_out": array(4, 6, dtype=np.float16)}, TypeError, r"grad_out has type float16"),
        ({"grad_weight": array(4)}, ValueError, r"grad_weight has shape \[4\]"),
        (dict.fromkeys(["grad_out", "out"], array(4, 6)), ValueError, r"out overlaps grad_out"),
    ],
    "softmax_dropout_backward": [
        ({"grad_out": array(6)}, ValueError, r"grad_out has shape \[6\], expected \[4, 6\]"),
        ({"grad_bias": array(3, 6)}, ValueError, r"grad_bias has shape \[3, 6\], expected one th"),
        (
            {"grad_mask": as_strided(array(6), (4, 6), (0, 4))},
            ValueError,
            r"grad_mask overlaps its",
        ),
        ({"dropout_prob": 1.5}, ValueError, r"dropout_prob is 1.5"),
        (dict.fromkeys(["grad_out", "out"], array(4, 6)), ValueError, r"out overlaps grad_out"),
    ],
    "softmax": [
        ({"dim": 2}, IndexError, r"dim is 2, expected -2 to 1"),
        ({"dim": -3}, IndexError, r"dim is -3"),
        ({"x": array(), "out": array(), "dim": 1}, IndexError, r"dim is 1, expected -1 to 0"),
        ({"x": array(0, 2), "out": array(0, 2), "dim": 5}, IndexError, r"dim is 5"),
        ({"x": array(4, dtype=np.int32), "out": None}, TypeError, r"x has type int32, expected fl"),
        ({"out": array(6, 4)}, ValueError, r"out has shape \[6, 4\], expected \[4, 6\] like x"),
        ({"out": array(1, 4, 6)}, ValueError, r"out has shape \[1, 4, 6\]"),
        ({"out": as_strided(array(6), (4, 6), (0, 4))}, ValueError, r"out overlaps itself"),
        ({"out": as_strided(array(30), (4, 6), (20, 4))}, ValueError, r"out overlaps itself"),
        (shifted("x", "out", 4, 6), ValueError, r"out partly overlaps x"),
        ({"x": square, "out": square.T}, ValueError, r"out partly overlaps x"),
        ({"x": array(*[1] * 9), "out": None}, ValueError, r"x has rank 9, expected 0 to 8"),
    ],
    "causal_softmax": [
        ({"x": array(6), "out": None}, ValueError, r"x has shape \[6\], expected \[..., queries"),
        ({"out": array(4, 6, dtype=np.float16)}, TypeError, r"out has type float16, expected fl"),
        (shifted("x", "out", 4, 6), ValueError, r"out partly overlaps x"),
    ],
    "softmax_dropout": [
        ({"dropout_prob": -0.1}, ValueError, r"dropout_prob is -0.1, expected 0 to 1"),
        ({"dropout_prob": 1.5, "is_training": False}, ValueError, r"dropout_prob is 1.5"),
        ({"dropout_prob": 1 + 1e-9}, ValueError, r"dropout_prob is 1.000000001"),
        ({"dropout_prob": float("nan")}, ValueError, r"dropout_prob is nan"),
        ({"mask": array(6, dtype=bool)}, TypeError, r"mask has type bool.*True means keep"),
        ({"bias": array(6, dtype=np.int64)}, TypeError, r"bias has type int64"),
        ({"mask": array(4)}, ValueError, r"mask has shape \[4\], expected .* \[4, 6\]"),
        ({"bias": array(2, 4, 6)}, ValueError, r"bias has shape \[2, 4, 6\]"),
        ({"seed": array(1)}, TypeError, r"seed has type float32, expected int64"),
        ({"offset": np.arange(2)}, ValueError, r"offset has shape \[2\], expected one value"),
        ({"input": square, "bias": square[0]}, ValueError, r"\w+ overlaps bias"),
    ],
    "rotary_embedding": [
        (
            {"positions": np.array([3, 0, 16])},
            IndexError,
            r"positions has 16 for token 2.* 16 rows",
        ),
        ({"positions": np.int32([3, 0, -1])}, IndexError, r"positions has -1 for token 2"),
        ({"positions": np.array([3, 0, 2**32])}, IndexError, r"positions has 4294967296"),
        ({"cos_sin_cache": array(0, 8)}, IndexError, r"positions has 3"),
        (
            {"positions": array(3)},
            TypeError,
            r"positions has type float32, expected int32 or int64",
        ),
        ({"positions": np.zeros((1, 1, 3), int)}, ValueError, r"positions has shape \[1, 1, 3\]"),
        ({"positions": np.arange(2)}, ValueError, r"query has shape \[3, 2, 8\], expected pos"),
        ({"query": array(3, 2, 8, dtype=float)}, TypeError, r"query has type float64"),
        ({"key": array(3, 8, dtype=np.float16)}, TypeError, r"key has type float16.* like query"),
        ({"key": array(3, 12)}, ValueError, r"key has shape \[3, 12\]"),
        ({"key": array(3, 2, 16)}, ValueError, r"key has shape \[3, 2, 16\]"),
        ({"key": array()}, ValueError, r"key has shape \[\]"),
        ({"head_size": 0}, ValueError, r"head_size is 0"),
        ({"cos_sin_cache": array(16, 7)}, ValueError, r"cos_sin_cache has .*an even width"),
        ({"cos_sin_cache": array(16, 10)}, ValueError, r"cos_sin_cache has .*at most head_size 8"),
        ({"cos_sin_cache": array(16)}, ValueError, r"cos_sin_cache has shape \[16\]"),
        ({"rope_dim_offset": 1}, ValueError, r"rope_dim_offset is 1, expected 0 to 0"),
        ({"rope_dim_offset": -2}, ValueError, r"rope_dim_offset is -2"),
        (same("query", "key", 3, 8), ValueError, r"query overlaps key"),
        (same("key", "cos_sin_cache", 3, 8), ValueError, r"key overlaps cos_sin_cache"),
    ],
    "reshape_and_cache_flash": [
        ({"slot_mapping": np.array([1, 2, 8])}, IndexError, r"slot_mapping has 8 .*less than 8"),
        ({"slot_mapping": np.array([1, 2**32])}, IndexError, r"slot_mapping has 4294967296"),
        ({"key_cache": array(2, 0, 2, 8), "value_cache": array(2, 0, 2, 8)}, IndexError, r"slot_m"),
        ({"slot_mapping": np.arange(4)}, ValueError, r"key has shape .*at least .* 4 tokens"),
        ({"slot_mapping": np.zeros((1, 3), int)}, ValueError, r"slot_mapping has shape \[1, 3\]"),
        ({"slot_mapping": array(3)}, TypeError, r"slot_mapping has type float32"),
        ({"key": array(3, 16)}, ValueError, r"key has shape \[3, 16\], expected \[tokens, heads"),
        ({"value": array(3, 2, 8, dtype=np.float16)}, TypeError, r"value has type float16"),
        ({"key_cache": array(2, 2, 4, 8)}, ValueError, r"key_cache has shape \[2, 2, 4, 8\]"),
        ({"value_cache": array(4, 2, 2, 8)}, ValueError, r"value_cache has shape \[4, 2, 2, 8\]"),
        ({"kv_cache_dtype": "int8"}, ValueError, r"kv_cache_dtype is 'int8', expected 'auto'"),
        ({"kv_cache_dtype": "fp8"}, TypeError, r"key_cache has type float32, expected float8_e4m3"),
        (fp8(kv_cache_dtype="auto"), TypeError, r"key_cache has type uint8, expected float32"),
        (fp8(float8_e4m3fn, kv_cache_dtype="auto"), TypeError, r"key_cache has type float8_e4m3fn"),
        (fp8(float8_e5m2), TypeError, r"key_cache has type float8_e5m2, expected float8_e4m3fn"),
        (
            fp8(k_scale=array(3)),
            ValueError,
            r"k_scale has shape \[3\], expected one value or \[2\]",
        ),
        (fp8(v_scale=array(1, dtype=float)), TypeError, r"v_scale has type float64"),
        (
            same("key_cache", "value_cache", 2, 4, 2, 8),
            ValueError,
            r"key_cache overlaps value_cache",
        ),
        ({"value_cache": keys, "key": keys[1]}, ValueError, r"value_cache overlaps key"),
    ],
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals(name, executors):
    execute = executors[0]
    execute(SPECS[name], good_arguments(name))
    for changes, error, words in REFUSALS[name]:
        arguments = good_arguments(name) | changes
        arrays = [value for value in arguments.values() if isinstance(value, np.ndarray)]
        before = [value.tobytes() for value in arrays]
        with pytest.raises(error, match=f"^{name}: {words}"):
            execute(SPECS[name], arguments)
        assert [value.tobytes() for value in arrays] == before, words


misaligned = np.zeros(97, np.uint8)[1:].view(np.float32).reshape(4, 6)
packed_records = np.zeros((4, 6), [("score", "f4"), ("flag", "u1")])
read_only = np.broadcast_to(array(3, 8), (3, 8))


@pytest.mark.parametrize(
    ("name", "changes", "error", "words"),
    [
        ("softmax", {"x": [1.0, 2.0]}, TypeError, "x is of type list, expected a NumPy array"),
        ("softmax", {"x": None}, TypeError, "x is of type NoneType"),
        ("softmax", {"x": array(4, 6, dtype=complex)}, TypeError, "x has type complex128"),
        ("softmax", {"x": array(4, 6, dtype=object)}, TypeError, "x has type object"),
        ("softmax", {"x": array(4, 6, dtype=">f4")}, TypeError, "x has .* native byte order"),
        ("softmax", {"x": np.ma.array(array(4, 6))}, TypeError, "x is .* without a mask"),
        ("softmax", {"x": misaligned}, ValueError, "x starts at address"),
        ("softmax", {"x": packed_records["score"]}, ValueError, "x has a stride of 30 bytes"),
        ("softmax", {"x": array(3, 8), "out": read_only}, ValueError, "out is read-only"),
        ("softmax", {"out": array(4, 6, dtype=float)}, TypeError, "out has type float64, exp"),
        ("softmax", {"dtype": np.float16}, TypeError, "out has type float32, expected float16"),
        ("softmax", {"dtype": "nonsense"}, TypeError, "dtype is nonsense"),
        ("softmax", {"dtype": np.int32, "out": None}, TypeError, "dtype is int32, expected a fl"),
        ("softmax", {"dim": 1.0}, TypeError, "dim is of type float, expected an integer"),
        ("softmax", {"dim": None}, TypeError, "dim is of type NoneType"),
        ("softmax", {"dim": 2**70}, ValueError, "dim is 1180591620717411303424"),
        ("softmax_dropout", {"dropout_prob": "0.1"}, TypeError, "dropout_prob is of type str"),
        ("softmax_dropout", {"is_training": array(6)}, TypeError, "is_training is of type numpy"),
        ("softmax_dropout_backward", {"seed": None}, TypeError, "seed is of type NoneType"),
        ("softmax_dropout", {"seed": 1.5}, TypeError, "seed is of type float"),
        ("softmax_dropout", {"seed": 2**64}, ValueError, "seed is 18446744073709551616"),
        ("paged_attention", {"window": 0}, ValueError, "window is 0, expected 1 or more"),
        ("paged_attention", {"seq_lens": [5, 4]}, TypeError, "seq_lens is of type list"),
        ("sample", {"top_p": 0}, ValueError, "top_p is 0, expected more than 0"),
        ("sample", {"top_k": 2.5}, TypeError, "top_k is of type float"),
        ("sample", {"out": array(3)}, TypeError, "out has type float32, expected int64"),
        ("rotary_embedding", {"key": read_only}, ValueError, "key is read-only"),
        ("rotary_embedding", {"is_neox": "no"}, TypeError, "is_neox is of type str"),
        ("reshape_and_cache_flash", {"kv_cache_dtype": None}, TypeError, "kv_cache_dtype is of"),
    ],
)
def test_refusals_of_python_objects(name, changes, error, words):
    with pytest.raises(error, match=f"^{name}: {words}"):
        SPECS[name].function(**good_arguments(name) | changes)


@settings(max_examples=3000)
@given(st.data())
def test_overlap_is_decided_exactly(data):
    shape = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    buffer = np.zeros(1024, np.float32)

    def draw_view(dtype):
        size = np.dtype(dtype).itemsize
        start = data.draw(st.integers(490, 510)) * 4 // size
        strides = [data.draw(st.integers(-12, 12)) * size for _ in shape]
        addresses = start * size + np.tensordot(strides, np.indices(shape), 1).ravel()
        touched = (addresses[:, None] + np.arange(size)).ravel().tolist()
        return as_strided(buffer.view(dtype)[start:], shape, strides), touched

    x, read = draw_view(np.float32)
    out, written = draw_view(data.draw(st.sampled_from([np.float32, np.float16])))
    allowed = len(set(written)) == len(written) and (
        read == written or not set(read) & set(written)
    )
    try:
        ferrule.softmax(x, dtype=out.dtype, out=out)
        refusal = ""
    except ValueError as error:
        refusal = str(error)
    assert ("overlaps" not in refusal) == allowed


def one_case_for_each_set_of_arrays(spec):
    found = {}
    for case in islice(spec.cases(), 200):
        arguments = case.build()[1]
        arrays = {k: v for k, v in arguments.items() if isinstance(v, np.ndarray)}
        if arguments.get("kv_cache_dtype") == "auto":  # Which reads no scale.
            arrays = {k: v for k, v in arrays.items() if not k.endswith("_scale")}
        if len(set(map(id, arrays.values()))) == len(arrays):
            found.setdefault((frozenset(arrays), arguments.get("inplace")), (arguments, arrays))
    return found.values()


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_every_output_is_checked_against_every_other_array(spec):
    pairs = 0
    for arguments, arrays in one_case_for_each_set_of_arrays(spec):
        with np.errstate(all="ignore"):
            targets = [o.target for o in spec.formula(**arguments) if o.target is not None]
        for (name, output), (other_name, other) in permutations(arrays.items(), 2):
            if output.nbytes <= 8 or not any(np.shares_memory(output, t) for t in targets):
                continue
            memory = np.zeros(output.nbytes + other.nbytes, np.uint8)
            moved = {
                name: np.ndarray(output.shape, output.dtype, memory),
                other_name: np.ndarray(other.shape, other.dtype, memory, offset=8),
            }
            with pytest.raises(ValueError, match="overlaps"):
                spec.function(**arguments | moved)
            assert not memory.any()
            pairs += 1
    assert pairs


def test_large_interleaved_slices_are_not_overlap():
    buffer = np.zeros(6_000_000, np.float32)
    assert ferrule.softmax(buffer[:4_000_000:4], out=buffer[1::6])[0] == np.float32(1e-6)
