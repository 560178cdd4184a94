"""An accelerated model's generate and forward, on Ferrule, beside the plain model's."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import (
    FAMILIES,
    MODELS,
    VOCABULARY,
    assert_close,
    assert_same_cache,
    assert_same_forward,
    assert_same_generation,
    generate,
    on_ferrule,
    pair,
    prompts,
)

from ferrule.transformers import _batch, _cache, _forward, accelerate
from ferrule.transformers._forward import CACHE

each_family = pytest.mark.parametrize("name", FAMILIES)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("lengths", [[1], [11], [13, 1, 6]], ids=str)
def test_greedy(name, lengths):
    assert_same_generation(*pair(name), **prompts(*lengths))


@each_family
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9},
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 2},
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "output_scores": True},
        {"eos_token_id": list(range(1, 20))},
        {"eos_token_id": list(range(1, 20)), "min_new_tokens": 4},
        {"stopping_criteria": [lambda tokens, scores: tokens[:, -1] % 3 == 0]},
        {"stopping_criteria": [lambda tokens, scores: tokens[:, -1] % 3 == 0], "eos_token_id": 1},
        {"use_cache": False},
        {"max_new_tokens": None, "max_length": 15},
    ],
    ids="+".join,
)
def test_ways_to_generate(name, options):
    plain, fast = pair(name)
    expected = assert_same_generation(plain, fast, **prompts(9, 4), **options).sequences
    with on_ferrule(fast):
        tokens = generate(fast, **prompts(9, 4), **options, return_dict_in_generate=False)
    assert tokens.tolist() == expected.tolist()


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_drafts_are_rolled_back(name):
    plain, fast = pair(name, eos_token_id=1)
    assert_same_generation(plain, fast, **prompts(9), assistant_model=pair("tied")[1])
    repetitive = prompts(4)["input_ids"].repeat(1, 3)
    assert_same_generation(plain, fast, input_ids=repetitive, prompt_lookup_num_tokens=3)


def test_generating_from_embeddings():
    plain, fast = pair()
    batch = prompts(9, 4)
    embeddings = plain.get_input_embeddings()(batch.pop("input_ids")).detach()
    before = embeddings.clone()
    assert_same_generation(plain, fast, inputs_embeds=embeddings, **batch)
    assert torch.equal(embeddings, before)


def test_generating_after_padding_on_the_right():
    assert_same_generation(*pair(), **prompts(9, 4, side="right"))


@pytest.fixture(params=["hnd", "dense pages"])
def _each_layout(request, monkeypatch):
    if request.param != "hnd":
        monkeypatch.setattr(_cache, "DENSE_PAGE_DEVICES", ("cpu",))


@pytest.mark.usefixtures("_each_layout")
@pytest.mark.parametrize("name", ["llama", "qwen2-sliding"])
@pytest.mark.parametrize("lengths", [[140, 140], [150, 3, 131]], ids=str)
def test_prompts_in_pieces_and_caches_that_outgrow_their_room(name, lengths, monkeypatch):
    monkeypatch.setattr(_batch, "MOST_TOKENS_AT_ONCE", 50)
    assert_same_generation(*pair(name), **prompts(*lengths), max_new_tokens=135)


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "qwen3-sliding"])
@pytest.mark.parametrize("order", ["fff", "fpf", "pfp"])
def test_a_cache_across_turns_and_between_models(name, order):
    plain, fast = pair(name)
    # Padding between turns would count in a sliding window.
    turns = [prompts(7, 4), prompts(3, 3 if "sliding" in name else 1), prompts(2, 2, seed=1)]

    def converse(models):
        cache = transformers.DynamicCache(config=plain.config)
        tokens = mask = torch.empty((2, 0), dtype=torch.long)
        for model, turn in zip(models, turns, strict=True):
            tokens = torch.cat([tokens, turn["input_ids"]], 1)
            mask = torch.cat([mask, turn["attention_mask"]], 1)
            options = {"attention_mask": mask, CACHE: cache, "max_new_tokens": 5}
            tokens = model.generate(tokens, **options)
            mask = torch.nn.functional.pad(mask, (0, 5), value=1)
        return tokens.tolist(), cache

    expected, expected_cache = converse([plain] * 3)
    with on_ferrule(fast):
        actual, cache = converse([fast if letter == "f" else plain for letter in order])
    assert actual == expected
    assert_same_cache(cache, expected_cache)


def test_a_cache_holds_little_more_than_its_tokens_or_its_window():
    fast = pair("qwen2-sliding")[1]
    full, sliding, _ = generate(fast, **prompts(9), max_new_tokens=300)[CACHE].layers
    assert full.room.capacity == full.get_seq_length() == 308
    assert sliding.room.capacity <= 7 + _cache.PAGE


def test_only_the_prompt_goes_through_forward_and_its_padding_is_computed_once():
    fast = pair()[1]
    with (
        mock.patch.object(_forward, "forward", wraps=_forward.forward) as forward,
        on_ferrule(fast) as attention,
    ):
        generate(fast, **prompts(20, 3))
    assert forward.call_count == 1
    assert len(attention.call_args_list[0].args[0]) == 20 + 3 + 1


def test_greedy_search_takes_a_nan_as_argmax_does():
    plain, fast = pair()
    for model in (plain, fast):
        model.lm_head.weight.data[5] = torch.nan
    assert torch.equal(*(m.generate(**prompts(4), max_new_tokens=3) for m in (plain, fast)))


def reloaded(cache):
    file = io.BytesIO()
    torch.save(cache, file)
    assert b"ferrule" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def with_shared_tensors(cache):
    other = copy.copy(cache)
    other.layers = [copy.copy(layer) for layer in cache.layers]
    return other


@pytest.mark.parametrize("name", ["llama", "mistral-sliding"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded, with_shared_tensors])
@torch.no_grad()
def test_copies_of_a_prompts_cache_go_their_own_ways(name, duplicate):
    plain, fast = pair(name)
    prefix = prompts(8)["input_ids"]
    with torch.inference_mode():
        first = fast(prefix)[CACHE]
    caches = {3: first, 4: duplicate(first)}
    for count in (1, 2):
        for token, cache in caches.items():
            whole = torch.cat([prefix, torch.full((1, count), token)], 1)
            with on_ferrule(fast):
                logits = fast(whole[:, -1:], **{CACHE: cache}).logits
            assert_close(logits, plain(whole).logits[:, -1:])


@pytest.mark.parametrize(
    "edit",
    [
        lambda cache: cache.crop(-3),
        lambda cache: cache.batch_select_indices(torch.tensor([1, 1])),
        lambda cache: cache.layers[1].values.mul_(2),
        lambda cache: setattr(cache.layers[0], "keys", -cache.layers[0].keys),
        lambda cache: cache.reset(),
    ],
)
@torch.no_grad()
def test_edits_to_a_cache_count_and_earlier_views_stay(edit):
    results = []
    for model in pair():
        cache = transformers.DynamicCache()
        model(**prompts(8, 8), **{CACHE: cache})
        view = cache.layers[2].keys
        edit(cache)
        results.append((model(prompts(2, 2)["input_ids"], **{CACHE: cache}).logits, view))
    assert_close(*results)


@each_family
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_forward_with_labels_is_the_same_on_the_padding_too(name, side, use_cache):
    plain, fast = pair(name)
    batch = prompts(*([5, 2, 1] if side == "right" else [12, 7, 1]), side=side)
    assert_same_forward(plain, fast, **batch, labels=batch["input_ids"], use_cache=use_cache)


@pytest.mark.parametrize("kept", [1, 3, 40, torch.tensor([4, 0, -1])], ids=str)
def test_logits_to_keep(kept):
    batch = prompts(9, 4)
    positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    assert_same_forward(*pair(), *batch.values(), positions, logits_to_keep=kept)


@torch.no_grad()
def test_results_as_a_tuple_are_not_overwritten_by_the_next_call():
    plain, fast = pair()
    with on_ferrule(fast):
        logits, cache = fast(**prompts(1), return_dict=False)
        fast(**prompts(1, seed=1), **{CACHE: None})
    assert_close(logits, plain(**prompts(1)).logits)
    assert cache.get_seq_length() == 1


@pytest.mark.usefixtures("_each_layout")
@pytest.mark.parametrize("name", ["qwen3", "qwen2-sliding"])
def test_any_masks_from_step_to_step(name):
    plain, fast = pair(name)

    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.integers(1, 6), min_size=1, max_size=3), st.randoms(use_true_random=False))
    @torch.no_grad()
    def check(counts, random):
        def draw(columns, *choices):
            return torch.tensor([[random.choice(choices) for _ in range(columns)] for _ in "ab"])

        caches = [transformers.DynamicCache(config=plain.config) for _ in "ab"]
        for step, count in enumerate(counts):
            call = draw(count, 0, 5), draw(sum(counts[: step + 1]), 0, 1), draw(count, 0, 0, 9)
            expected = plain(*call, caches[0]).logits
            assert_close(fast(*call, caches[1]).logits, expected)
            assert_same_cache(caches[1], caches[0])

    check()


@pytest.fixture(scope="module")
def tokenizer():
    # Stop strings need the last.
    names = [*(f"t{i}" for i in range(VOCABULARY - 1)), "abcdef"]
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({name: i for i, name in enumerate(names)})
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="t0", padding_side="left"
    )


def test_pipeline(tokenizer):
    def run(model):
        pipeline = transformers.pipeline(
            "text-generation", model, tokenizer=tokenizer, device="cpu"
        )
        return pipeline(["t5 t9 t2", "t11"], batch_size=2, max_new_tokens=9, do_sample=False)

    plain, fast = pair()
    with on_ferrule(fast):
        assert run(fast) == run(plain)


@pytest.mark.parametrize("num_beams", [1, 2])
def test_stop_strings(tokenizer, num_beams):
    options = {"stop_strings": ["7"], "tokenizer": tokenizer, "num_beams": num_beams}
    assert_same_generation(*pair(), **prompts(9, 4), **options)


def test_streamers_on_several_threads_at_once(tokenizer):
    plain, fast = pair()
    batches = [prompts(5, seed=seed) for seed in range(3)]
    streamers = [transformers.TextIteratorStreamer(tokenizer, timeout=60) for _ in batches]
    with on_ferrule(fast), ThreadPoolExecutor(3) as threads:
        for batch, streamer in zip(batches, streamers, strict=True):
            threads.submit(fast.generate, **batch, streamer=streamer, max_new_tokens=30)
        texts = ["".join(streamer) for streamer in streamers]
    assert texts == [tokenizer.decode(plain.generate(**b, max_new_tokens=30)[0]) for b in batches]


@torch.no_grad()
def assert_at_most_twice_the_plain_error(exact, tokens, dtype):
    """On the prompt's logits, and on those of decoding the same tokens one by one."""

    def logits(model):
        half = tokens.shape[1] // 2
        steps = [model(tokens[:, :half])]
        steps += [model(t, **{CACHE: steps[0][CACHE]}) for t in tokens[:, half:].split(1, 1)]
        return torch.cat([step.logits for step in steps], 1).float()

    plain = copy.deepcopy(exact).to(dtype)
    fast = accelerate(copy.deepcopy(plain))
    with on_ferrule(fast):
        ours = logits(fast) - exact(tokens).logits
    theirs = logits(plain) - exact(tokens).logits
    assert ours.abs().max() <= 2 * theirs.abs().max()
    assert ours.norm() <= 2 * theirs.norm()


@each_family
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_logits(name, dtype):
    assert_at_most_twice_the_plain_error(pair(name)[0], prompts(30, 30)["input_ids"], dtype)


@pytest.mark.full
def test_a_pretrained_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    words = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    plain, fast = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for _ in "ab"
    )
    accelerate(fast)
    texts = [
        "The capital of France is",
        "def fibonacci(n):",
        "Once upon a time, in a town by the sea,",
    ]
    batch = words(texts, padding=True, return_tensors="pt")
    expected = generate(plain, **batch, max_new_tokens=48).sequences
    with on_ferrule(fast):
        assert generate(fast, **batch, max_new_tokens=48).sequences.tolist() == expected.tolist()
    assert_at_most_twice_the_plain_error(plain, expected[2:], torch.bfloat16)
