"""What the case lists cannot show of the inference operators."""

import array_api_strict
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ferrule
from ferrule._bench import peer_torch
from ferrule._bench.peer_torch import as_tensors
from ferrule._specs import SPECS, activation, fused, linear, paged_attention, sample
from ferrule._specs.arena import DATA_TYPES
from ferrule._specs.spec import Case, verify

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.usefixtures("_each_target")
@pytest.mark.parametrize("dtype", DATA_TYPES)
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("linear", ((1,), 500, 4096)),
        ("linear", ((7,), 500, 577)),
        ("linear", ((100,), 300, 4096)),
        ("linear", ((100,), 300, 300)),
        ("paged_attention", (3, (5000,), (8, 2), 128)),
        ("paged_attention", (8, (9,), (8, 8), 64)),
        ("paged_attention", ((300,), (300,), (6, 2), 64)),
        ("paged_attention", ((40,), (3000,), (4, 1), 128)),
    ],
)
def test_error_is_within_twice_pytorchs(name, settings, dtype):
    module = linear if name == "linear" else paged_attention
    _, arguments = Case(module._arguments, *settings, dtype).build()
    (wanted,) = SPECS[name].formula(**arguments)
    ours = SPECS[name].function(**arguments).astype(np.float64)
    peer = next(getattr(peer_torch, name)(**arguments))
    theirs = peer.result() if peer.result else peer.run().double().numpy()
    assert np.linalg.norm(ours - wanted.values) <= 2 * np.linalg.norm(theirs - wanted.values)


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.sampled_from([0, 1, 1, 2, 5, 70, 150]), st.integers(0, 1500)), max_size=4
    ),
    st.integers(1, 9),
    st.integers(1, 3),
    st.sampled_from([5, 32, 80]),
    st.sampled_from(DATA_TYPES),
    st.fixed_dictionaries(
        {
            "block_size": st.integers(1, 40),
            "window": st.none() | st.integers(1, 1200),
            "causal": st.booleans(),
            "alibi": st.booleans(),
        }
    ),
)
def test_random_batches(sequences, group, kv_heads, dim, dtype, options):
    tokens, lengths = tuple(t for t, _ in sequences), tuple(n for _, n in sequences)
    heads = (group * kv_heads, kv_heads)
    case = Case(
        paged_attention._arguments, tokens, lengths, heads, dim, dtype, padding=1, **options
    )
    verify(paged_attention.SPEC, case)


@pytest.mark.usefixtures("_each_target")
@pytest.mark.parametrize("dtype", DATA_TYPES)
def test_rope_and_cache_has_the_bits_of_its_two_operators(dtype):
    spec = SPECS["rope_and_cache"]
    arena, arguments = Case(fused._rope, (90, 3, 46), 2, dtype, fp8="fp8", scales=(3,)).build()
    arguments["cos_sin_cache"] = arena.normal(arguments["cos_sin_cache"].shape, "f32")
    wanted = spec.formula(**arguments)
    spec.function(**arguments)
    assert [o.target.tobytes() for o in wanted] == [o.values.tobytes() for o in wanted]


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, np.array([1, 16, 4, 9]) / 30),
        ({"top_k": 2}, np.array([0, 4, 0, 3]) / 7),
        ({"top_p": 0.75}, np.array([0, 4, 2, 3]) / 9),
        # Of all four, two would not reach this share. Of the top three they do.
        ({"top_k": 3, "top_p": 0.75}, np.array([0, 4, 0, 3]) / 7),
    ],
)
def test_rows_draw_independently_from_the_distribution(settings, wanted):
    rows = 40000
    logits = np.broadcast_to(np.log([1, 4, 2, 3], dtype=np.float32), (rows, 4))
    counts = np.bincount(ferrule.sample(logits, seed=5, **settings), minlength=4)
    expected = rows * np.array(wanted)
    assert np.all(abs(counts - expected) <= 4 * np.sqrt(expected))


def test_a_row_with_its_own_seed_draws_the_same_anywhere():
    logits = np.random.default_rng(0).standard_normal((50, 999), np.float32)
    seeds, order = np.arange(50), np.random.default_rng(1).permutation(50)
    tokens = ferrule.sample(logits, seed=seeds)
    assert np.array_equal(ferrule.sample(logits[order], seed=seeds[order]), tokens[order])
    assert ferrule.sample(logits[7], seed=7) == tokens[7]


def test_samples_are_fresh_or_follow_pytorchs_generator():
    logits = torch.zeros(8, 10000)
    assert not np.array_equal(ferrule.sample(logits.numpy()), ferrule.sample(logits.numpy()))
    torch.manual_seed(0)
    first, second = ferrule.sample(logits), ferrule.sample(logits)
    torch.manual_seed(0)
    assert ferrule.sample(logits, 0.0).tolist() == [0] * 8  # It draws nothing.
    assert torch.equal(ferrule.sample(logits), first)
    assert not torch.equal(first, second)


MIXED = (paged_attention._arguments, (1, 20), (9, 30), (4, 2), 16, "f32")
CALLS = [
    ("fused_add_rms_norm", Case(fused._add_norm, (3, 20), "f32")),
    ("rope_and_cache", Case(fused._rope, (5, 2, 8), 2, "f32")),
    ("silu_and_mul", Case(activation._arguments, "silu_and_mul", (3, 5), "f32", out="new")),
    (
        "gelu_and_mul",
        Case(activation._arguments, "gelu_and_mul", (3, 5), "bf16", approximate="tanh"),
    ),
    ("gelu", Case(activation._arguments, "gelu", (3, 5), "f32", out="new")),
    ("linear", Case(linear._arguments, (2, 3), 7, 5, "f32", out="new", bias=("f32", "dense"))),
    ("paged_attention", Case(*MIXED, out="new", return_lse=True, window=7, scale=0.3)),
    ("paged_attention", Case(*MIXED, fp8="fp8", typed=False, k_scale=0.5)),
    ("sample", Case(sample._arguments, (9, 50), "f32", out="new", temperature=0.7, top_k=9)),
]
each_call = pytest.mark.parametrize(("name", "case"), CALLS, ids=[name for name, _ in CALLS])


def tensors_of(case):
    arguments = as_tensors(case.build()[1])
    return {k: v.clone() if torch.is_tensor(v) else v for k, v in arguments.items()}


@each_call
def test_compiled_calls_give_the_same_bits(name, case):
    def call(arguments):
        return getattr(ferrule, name)(**arguments)

    torch.compiler.reset()
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)
    outcomes = []
    for function in (call, compiled):
        arguments = tensors_of(case)
        outcomes.append([function(arguments), *filter(torch.is_tensor, arguments.values())])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0, equal_nan=True)


def test_compiled_samples_are_fresh():
    torch.compiler.reset()
    twice = torch.compile(lambda x: (ferrule.sample(x), ferrule.sample(x)), fullgraph=True)
    draws = [*twice(torch.zeros(8, 1000)), *twice(torch.zeros(8, 1000))]
    assert len({tuple(tokens.tolist()) for tokens in draws}) == 4


@each_call
def test_no_result_is_silently_detached(name, case):
    arguments = tensors_of(case)
    next(iter(arguments.values())).requires_grad_()
    with pytest.raises(ferrule.UnsupportedError, match="requires a gradient"):
        getattr(ferrule, name)(**arguments)
    torch.compiler.reset()
    with pytest.raises(ferrule.UnsupportedError, match="requires a gradient"):
        torch.compile(lambda given: getattr(ferrule, name)(**given), backend="aot_eager")(arguments)


def test_results_of_other_shapes_are_of_the_producers_kind():
    _, arguments = Case(*MIXED, out="new", return_lse=True).build()
    wanted = ferrule.paged_attention(**arguments)
    query = array_api_strict.asarray(arguments["query"])
    results = ferrule.paged_attention(**arguments | {"query": query})
    for result, expected in zip(results, wanted, strict=True):
        assert type(result) is type(query)
        assert np.array_equal(np.from_dlpack(result), expected)
    assert ferrule.sample(query, 0.0).dtype == array_api_strict.int64
