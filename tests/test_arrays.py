"""NumPy arrays and other DLPack producers."""

import gc
import subprocess
import sys
import tracemalloc

import array_api_strict
import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import ferrule


class Producer:
    """Has nothing but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


def python(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True)


def test_pytorch_is_never_imported():
    code = "import sys, numpy, ferrule; ferrule.softmax_dropout(numpy.ones(3), 0.5)"
    assert python(code + "; print('torch' in sys.modules)").stdout == "False\n"


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16, np.float64])
def test_a_new_result_is_a_row_major_array_of_the_same_type(dtype):
    result = ferrule.softmax(np.zeros((4, 3), dtype).T)
    assert (type(result), result.dtype, result.flags.c_contiguous) == (np.ndarray, dtype, True)
    assert_array_equal(result, 0.25)


def test_numpy_scalars_serve_as_numbers_and_tensors():
    x = np.zeros((2, 4))
    assert ferrule.softmax(np.float32(3)) == 1
    assert_array_equal(ferrule.softmax(x, np.int32(0), dtype="float16"), np.float16(0.5))
    assert_array_equal(
        ferrule.softmax_dropout(
            x, np.float32(0.5), np.True_, seed=np.uint64(2**63), offset=np.int8(2)
        ),
        ferrule.softmax_dropout(x, 0.5, seed=2**63, offset=2),
    )


def test_inplace_without_dropout_returns_the_input_and_allocates_nothing():
    x = np.zeros((500, 1024), np.float32)
    tracemalloc.start()
    result = ferrule.softmax_dropout(x, 0.5, is_training=False, inplace=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result is x
    assert peak < 1024
    assert_array_equal(x, 1 / 1024)


def test_inplace_leaves_what_it_cannot_write():
    for x in (
        np.broadcast_to(np.zeros(4), (3, 4)),
        torch.zeros(4).expand(3, 4),
        np.frombuffer(bytes(32)),
    ):
        assert (ferrule.softmax_dropout(x, 0, inplace=True) == 0.25).all()
        assert (x == 0).all()


def test_scales_are_ignored_for_auto():
    key = np.ones((1, 1, 2), np.float32)
    keys, values = np.zeros((2, 1, 1, 1, 2), np.float32)
    ferrule.reshape_and_cache_flash(
        key, key, keys, values, np.array([0]), "auto", np.zeros(7, int), 3.0
    )
    assert_array_equal([keys, values], 1)


@pytest.mark.parametrize("wrap", [Producer, OldProducer])
def test_other_producers_are_used_in_place(wrap):
    x = np.zeros((4, 6), np.float32)
    references = sys.getrefcount(x)
    view = wrap(x[:, ::3])
    assert ferrule.softmax(view, out=view) is view
    assert_array_equal(x[0], [0.5, 0, 0, 0.5, 0, 0])
    del view
    gc.collect()
    assert sys.getrefcount(x) == references
    assert ferrule.softmax(wrap(torch.zeros(2, dtype=torch.bfloat16))).dtype == bfloat16


def test_a_read_only_producer_is_no_output():
    frozen = Producer(np.frombuffer(bytes(32)))
    assert_array_equal(ferrule.softmax(frozen), 0.25)
    with pytest.raises(ValueError, match="softmax: out is read-only"):
        ferrule.softmax(frozen, out=frozen)


def test_a_new_result_is_of_the_producers_kind():
    x = array_api_strict.zeros((2, 4), dtype=array_api_strict.float32)
    result = ferrule.softmax(x)
    assert (type(result), result.dtype) == (type(x), x.dtype)
    assert array_api_strict.all(result == 0.25)
    assert ferrule.softmax(x, dtype=array_api_strict.float64).dtype == array_api_strict.float64


def test_kinds_mix_in_one_call():
    result = ferrule.softmax_dropout(torch.zeros(2), 0, mask=np.array([0, -np.inf]))
    assert torch.equal(result, torch.tensor([1.0, 0.0]))


def test_calls_leak_no_references():
    x, out = np.zeros(4), torch.zeros(4, dtype=torch.float64)
    watched = (x, out, x.dtype)
    before = [sys.getrefcount(item) for item in watched]
    for _ in range(100):
        ferrule.softmax(x, out=out)
        ferrule.softmax_dropout(x, 0.5, bias=out)
        ferrule.softmax_dropout(out, 0.5)
        with pytest.raises(IndexError):
            ferrule.softmax(x, 3)
    gc.collect()
    assert [sys.getrefcount(item) for item in watched] == before
