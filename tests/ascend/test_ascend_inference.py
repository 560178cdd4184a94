"""What is special to attention, sampling and rope_and_cache on Ascend."""

import numpy as np
import pytest

import ferrule
from ferrule._specs import SPECS, fused, sample
from ferrule._specs import paged_attention as attention
from ferrule._specs.arena import bits
from ferrule._specs.spec import Case, verify

pytestmark = pytest.mark.usefixtures("forward_strides")

# Three sequences on each route of attention.
ROUTES = {
    "in place": ((1, 1, 1), "bf16", {}),
    "gathered": ((2, 5, 1), "bf16", {}),
    "banded": ((2, 5, 1), "bf16", {"window": 20}),
    "composed": ((2, 5, 1), "f32", {"window": 20}),
}


def three_sequences(route, **more):
    tokens, dtype, options = ROUTES[route]
    return Case(attention._arguments, tokens, (9, 40, 17), (4, 2), 16, dtype, **options, **more)


def changed(arena, case, change):
    own, arguments = case.build()
    arena.buffers = own.buffers
    change(arguments)
    return arguments


@pytest.mark.full
def test_the_cases_with_alibi(execute):
    """The case list reverses the slopes in memory, so Ascend refuses those as they stand."""
    cases = [case for case in attention.SPEC.cases() if " alibi " in f"{case.name} "]
    assert cases
    for case in cases:
        verify(attention.SPEC, case, [execute])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("indices", "bad"), [("i32", -1), ("i32", 7), ("i64", 2**32)])
def test_a_bad_block_blanks_its_sequence(route, indices, bad, execute):
    case = three_sequences(route, indices=(indices, "dense"))
    (_, good), (_, arguments) = case.build(), case.build()
    assert len(good["key_cache"]) == 7
    wanted = execute(attention.SPEC, good)
    wanted[slice(*good["cu_seqlens_q"][1:3])] = 0
    arguments["block_table"][1, 2] = bad
    with pytest.raises(IndexError, match="paged_attention skipped a token: block_table has"):
        execute(attention.SPEC, arguments)
    assert np.array_equal(bits(arguments["out"]), bits(wanted))


def test_any_block_is_bad_in_an_empty_cache(execute):
    _, arguments = three_sequences("gathered").build()
    arguments |= {name: arguments[name][:0] for name in ("key_cache", "value_cache")}
    with pytest.raises(IndexError, match="block_table has"):
        execute(attention.SPEC, arguments)
    assert not arguments["out"].any()


@pytest.mark.parametrize(
    ("name", "index", "bad", "words"),
    [
        ("seq_lens", 1, -1, "seq_lens has -1 for sequence 1"),
        ("seq_lens", 2, 65, "seq_lens has 65 for sequence 2"),
        ("cu_seqlens_q", 0, 1, "cu_seqlens_q starts at 1"),
        ("cu_seqlens_q", 2, 1, "cu_seqlens_q has 1 at 2"),
        ("cu_seqlens_q", 3, 9, "cu_seqlens_q has 9 at 3"),
    ],
)
def test_bad_lengths_are_refused_before_any_launch(name, index, bad, words, runner, execute):
    _, arguments = three_sequences("gathered").build()
    arguments[name][index] = bad
    with pytest.raises(IndexError, match=words):
        execute(attention.SPEC, arguments)
    assert runner.notes["launches"] == "0"


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("side", ["key_cache", "value_cache"])
@pytest.mark.parametrize("key", [16, 39])
def test_nan_reaches_only_the_queries_that_see_it(route, side, key, execute):
    """With the window, only the first of the five queries sees key 16."""

    def spoil(arguments):
        arguments[side][arguments["block_table"][1, key // 16], key % 16, 1, 3] = np.nan

    verify(attention.SPEC, Case(changed, three_sequences(route), spoil), [execute])


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("axis", range(4))
def test_expanded_inputs(dtype, axis, execute):
    def expand(arguments):
        for name in ("query", "key_cache", "value_cache", "block_table"):
            array = arguments[name]
            if name != "block_table":
                array[...] = np.random.default_rng(0).standard_normal(array.shape)
            first = array[(slice(None),) * (axis % array.ndim) + (slice(1),)]
            arguments[name] = np.broadcast_to(first, array.shape)

    case = Case(attention._arguments, (1, 3), (20, 18), (4, 2), 16, dtype)
    verify(attention.SPEC, Case(changed, case, expand), [execute])


def test_sequences_may_share_more_pages_than_the_cache_has(execute):
    def share(arguments):
        table = arguments["block_table"]
        table[:] = table[np.argmin(table[:, 0])]
        for name in ("key_cache", "value_cache"):
            arguments[name] = arguments[name][: table[0, 0] + 1]

    case = Case(attention._arguments, 9, (16,), (2, 1), 16, "bf16")
    verify(attention.SPEC, Case(changed, case, share), [execute])


@pytest.mark.parametrize(
    ("tokens", "lengths", "heads", "options"),
    [
        (1, (3,), (256, 4), {}),
        (1, (3,), (257, 257), {}),
        (1, (3,), (65, 1), {}),
        (1, (3,), (1, 1), {"block_size": 512}),
        (1, (3,), (1, 1), {"block_size": 528}),
        (4096, (1,), (1, 1), {"block_size": 1}),
        (4097, (1,), (1, 1), {"block_size": 1}),
        ((9, 2), (4, 30), (2, 1), {"causal": False}),
        ((9, 2), (4, 30), (2, 1), {"causal": False, "window": 3}),
    ],
)
def test_attention_at_the_vendors_limits(tokens, lengths, heads, options, execute):
    case = Case(attention._arguments, tokens, lengths, heads, 16, "bf16", **options)
    verify(attention.SPEC, case, [execute])


def test_unlike_sequences_are_not_padded_to_one_size(runner, execute):
    """That would take 500 MB for each tensor of scores."""
    case = Case(attention._arguments, (600, 1, 2), (600, 100_000, 5), (1, 1), 1, "f32", window=None)
    verify(attention.SPEC, case, [execute])
    assert int(runner.notes["scratch_bytes"]) < 30e6


def test_a_window_keeps_scratch_linear(runner, execute):
    sizes = []
    for tokens in (512, 2048):
        case = Case(attention._arguments, (tokens,), (tokens,), (1, 1), 2, "f32", window=9)
        verify(attention.SPEC, case, [execute])
        sizes.append(int(runner.notes["scratch_bytes"]))
    assert sizes[1] < 5 * sizes[0]


@pytest.mark.parametrize("layout", ["dense", "HND"])
def test_a_bad_position_keeps_its_token_out_of_the_cache(layout, execute):
    spec, case = SPECS["rope_and_cache"], Case(fused._rope, (3, 2, 8), 2, "bf16", cache=layout)
    (_, wanted), (_, arguments) = case.build(), case.build()
    wanted["slot_mapping"][1] = arguments["positions"][1] = -1
    execute(spec, wanted)
    with pytest.raises(IndexError, match="skipped a token: positions has"):
        execute(spec, arguments)
    for name in ("key_cache", "value_cache"):
        assert np.array_equal(bits(arguments[name]), bits(wanted[name]))


@pytest.mark.parametrize("filters", sample._FILTERS, ids=str)
@pytest.mark.parametrize(
    "draw",
    [
        {"seed": 2**64 - 3, "offset": 2**63 + 5},
        {"seed": np.array(-(2**62) - 1), "offset": 2**64 - 1},
        {"seed": 7, "offset": np.arange(-100, 100, dtype=np.int32)},
        {"seed": np.random.default_rng(0).integers(-(2**63), 2**63, 200)},
    ],
    ids=["numbers", "one seed", "offsets", "seeds"],
)
def test_tokens_are_the_cpus(filters, draw, execute):
    """Rounded logits have ties, also between 0 and -0."""
    logits = np.random.default_rng(1).standard_normal((200, 60), np.float32).round()
    arguments = {"logits": logits} | filters | draw
    assert np.array_equal(execute(sample.SPEC, arguments), ferrule.sample(**arguments))


@pytest.mark.parametrize(("count", "top_p", "kept"), [(2, 0.5, 1), (10, 0.1, 1), (8, 0.75, 6)])
def test_top_p_on_a_boundary(count, top_p, kept, execute):
    arguments = {"logits": np.zeros((100, count), np.float32), "top_p": top_p, "seed": 1}
    assert set(execute(sample.SPEC, arguments)) == set(range(kept))


@pytest.mark.full
def test_the_largest_vocabulary(execute):
    arguments = {"logits": np.zeros(2**23, np.float32), "seed": 1}
    assert execute(sample.SPEC, arguments) == ferrule.sample(**arguments)


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("logits", [1, np.nan, 2]),
        ("logits", [-np.inf] * 3),
        ("logits", [-np.inf, np.inf, np.inf]),
        *(("temperature", bad) for bad in (-1, np.inf, np.nan)),
        ("top_k", -2),
        *(("top_p", bad) for bad in (0, 1.5, np.nan)),
    ],
)
@pytest.mark.parametrize("greedy", [False, True])
def test_a_bad_row_gives_token_0(name, bad, greedy, execute):
    arguments = {
        "logits": np.float32([[0, 0, 90], [0, 0, 90], [0, 90, 0]]),
        "temperature": np.ones(3, np.float32),
        "top_k": np.full(3, 2),
        "top_p": np.full(3, 0.9, np.float32),
        "out": np.full(3, -1),
        "seed": 1,
    }
    arguments[name][1] = bad
    if greedy:
        arguments |= {"top_k": 1} if name == "temperature" else {"temperature": 0.0}
    with pytest.raises(IndexError, match="sample skipped a row"):
        execute(sample.SPEC, arguments)
    assert arguments["out"].tolist() == [2, 0, 1]
