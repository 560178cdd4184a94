"""What Ferrule cannot speed up gives the model's own result."""

import functools

import pytest
import torch
import transformers
from tiny_models import (
    FAMILIES,
    assert_close,
    assert_same_forward,
    generate,
    pair,
    plain_model,
    prompts,
)
from torch import nn
from torch.nn.utils import parametrizations, prune

from ferrule.transformers import _model, accelerate
from ferrule.transformers._families import family_of
from ferrule.transformers._forward import CACHE
from ferrule.transformers._weights import DeclinedError, Weights


@pytest.fixture(autouse=True)
def _report_again():
    _model.report.cache_clear()


class Adapter(nn.Linear):
    def __init__(self, base):
        super().__init__(base.in_features, base.out_features, bias=False)
        self.weight = base.weight

    def forward(self, x):
        return super().forward(x) + x[..., :1]


class Quantised(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        if function is not nn.functional.linear:
            return super().__torch_function__(function, types, arguments, options)
        with torch._C.DisableTorchFunctionSubclass():
            return function(arguments[0], (arguments[1] * 8).round() / 8)


def doubled(module, inputs, output):
    return 2 * output


def replace(path, make):
    def change(model):
        parent, _, name = path.rpartition(".")
        owner = model.get_submodule(parent)
        setattr(owner, name, make(getattr(owner, name)))

    return change


def narrow_one_mlp(model):
    mlp = model.model.layers[1].mlp
    for linear in (mlp.gate_proj, mlp.up_proj):
        linear.weight = nn.Parameter(linear.weight[:50])
    mlp.down_proj.weight = nn.Parameter(mlp.down_proj.weight[:, :50])


def attend_to_values(module, query, key, value, mask, **options):
    return value[:, :, -query.shape[2] :].repeat_interleave(3, 1).transpose(1, 2), None


def use_own_attention(model):
    transformers.AttentionInterface.register("values_alone", attend_to_values)
    model.set_attn_implementation("values_alone")


def shift_positions(own):
    @functools.wraps(own)
    def prepare(*arguments, **options):
        inputs = own(*arguments, **options)
        return inputs | {"position_ids": 2 * inputs["position_ids"]}

    return prepare


def negate_logits(module, inputs, output):
    output.logits.neg_()


LAYER = "model.layers.1"
CHANGES = {
    "adapter": replace(f"{LAYER}.self_attn.v_proj", Adapter),
    "adapter on the head": replace("lm_head", Adapter),
    "quantised weight": replace(
        f"{LAYER}.mlp.up_proj.weight", lambda w: nn.Parameter(w.data.as_subclass(Quantised))
    ),
    "parametrised weight": lambda m: parametrizations.spectral_norm(m.model.layers[0].mlp.up_proj),
    "pruned weight": lambda m: prune.l1_unstructured(m.model.layers[0].mlp.up_proj, "weight", 0.5),
    "narrower layer": narrow_one_mlp,
    "other activation": replace(f"{LAYER}.mlp.act_fn", lambda _: nn.ReLU()),
    "other norm": replace("model.norm", lambda _: nn.Identity()),
    "patched forward": replace(f"{LAYER}.mlp.forward", lambda own: lambda x: -own(x)),
    "hook": lambda m: m.model.layers[2].mlp.register_forward_hook(doubled),
    "hook before": lambda m: m.model.norm.register_forward_pre_hook(lambda _, x: x[0] + 1),
    "hook on the head": lambda m: m.lm_head.register_forward_hook(doubled),
    "hook on the embedding": lambda m: m.model.embed_tokens.register_forward_hook(doubled),
    "hook on the model": lambda m: m.register_forward_hook(negate_logits),
    "patched inputs": replace("prepare_inputs_for_generation", shift_positions),
    "registered attention": use_own_attention,
    "attention scale": replace(f"{LAYER}.self_attn.scaling", lambda scale: 3 * scale),
    "fewer layers": lambda m: setattr(m.config, "num_hidden_layers", 2),
    "dropout": lambda m: setattr(m.train().model.layers[0].self_attn, "attention_dropout", 0.5),
    "f64": lambda m: m.double(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("when", ["before", "after"])
def test_changed_models(change, when):
    plain, fast = pair() if when == "after" else (plain_model(), plain_model())
    generate(fast, **prompts(3))
    for model in (plain, fast):
        torch.manual_seed(0)
        CHANGES[change](model)
    expected = generate(plain, **prompts(6, 3)).logits
    assert_close(generate(accelerate(fast), **prompts(6, 3)).logits, expected)


@pytest.mark.parametrize("on_model", [False, True])
def test_hooks_that_come_during_generation(on_model):
    def run(model):
        def steer(tokens, scores):
            if tokens.shape[1] == 8 and on_model:
                model.register_forward_hook(negate_logits)
            elif tokens.shape[1] == 8:
                model.model.layers[1].mlp.register_forward_hook(doubled)
            return scores

        return generate(model, **prompts(6, 2), logits_processor=[steer]).logits

    assert_close(*map(run, pair()))


def test_a_patched_class(monkeypatch):
    plain, fast = pair()
    monkeypatch.setattr(type(plain.model.layers[0].mlp), "forward", lambda self, x: x)
    assert_close(*(generate(model, **prompts(6)).logits for model in (plain, fast)))


def test_a_forward_that_was_wrapped_before_is_reported(caplog):
    model = plain_model()
    model.forward = torch.no_grad()(model.forward)
    accelerate(model)
    assert "the model has a forward of its own" in caplog.text


def test_a_global_hook():
    with nn.modules.module.register_module_forward_hook(
        lambda module, inputs, output: 2 * output if isinstance(module, nn.Linear) else None
    ):
        assert_close(*(generate(model, **prompts(6)).logits for model in pair()))


CALLS = {
    "attentions": {"output_attentions": True},
    "hidden states": {"output_hidden_states": True},
    "custom mask": {"attention_mask": torch.linspace(-3, 0, 128).view(2, 1, 8, 8)},
    "short mask": {"attention_mask": torch.tensor([[1, 0, 1], [1, 1, 0]])},
    "packed": {
        "attention_mask": None,
        "position_ids": torch.arange(8)[None] % 3,
        "use_cache": False,
    },
    "fractional positions": {"position_ids": torch.arange(8)[None] / 2},
    "not causal": {"is_causal": False},
    "logits of padding": prompts(8, 3),
}


@pytest.mark.parametrize("call", CALLS)
@torch.no_grad()
def test_calls(call, caplog):
    plain, fast = pair()
    for model in (plain, fast):
        model.set_attn_implementation("eager")
    expected, actual, _ = (
        {key: value for key, value in model(**prompts(8, 8) | CALLS[call]).items() if key != CACHE}
        for model in (plain, fast, fast)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert [record.name for record in caplog.records].count("ferrule") == 1
    assert_same_forward(plain, fast, **prompts(8, 8))


@torch.no_grad()
def test_padding_on_the_right_in_a_sliding_window():
    assert_close(*(m(**prompts(12, 6, side="right")).logits for m in pair("mistral-sliding")))


def test_a_window_that_reaches_padding_between_turns_during_generation():
    batch = prompts(4, 4) | {"attention_mask": torch.tensor([[1, 0, 0, 1], [1, 1, 1, 1]])}
    assert_close(*(generate(model, **batch).logits for model in pair("mistral-sliding")))


def test_a_static_cache():
    options = prompts(6, 3) | {"cache_implementation": "static"}
    assert_close(*(generate(model, **options).logits for model in pair()))


@torch.no_grad()
def test_autocast_and_compiling():
    plain, fast = pair()
    with torch.autocast("cpu"):
        assert torch.equal(fast(**prompts(6)).logits, plain(**prompts(6)).logits)
    compiled = torch.compile(fast, backend="eager", fullgraph=True)
    tokens = prompts(6)["input_ids"]
    assert_close(compiled(tokens, use_cache=False).logits, plain(tokens).logits)


def test_a_device_that_ferrule_lacks():
    with pytest.raises(DeclinedError, match="the model is on meta"):
        Weights(plain_model().to("meta"), family_of(transformers.LlamaForCausalLM))


@pytest.mark.parametrize("name", FAMILIES)
def test_gradients_and_generating_after_a_training_step(name):
    plain, fast = pair(name)
    batch = prompts(9, 4, side="right")
    for model in (plain, fast):
        generate(model, **prompts(3))
        model.train()(**batch, labels=batch["input_ids"]).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert_close(*([p.grad for p in model.parameters()] for model in (fast, plain)))
    assert_same_forward(plain.eval(), fast.eval(), **prompts(7))


def test_gradients_after_a_prefix_that_ferrule_cached():
    def gradient(model):
        with torch.no_grad():
            cache = model(**prompts(5))[CACHE]
        model(torch.tensor([[4, 5]]), **{CACHE: cache}).logits.square().sum().backward()
        return [parameter.grad / 100 for parameter in model.parameters()]

    assert_close(*map(gradient, pair()))


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model(),
        lambda model: model(torch.tensor([[500]])),
        lambda model: model(torch.tensor([[5]]), inputs_embeds=torch.zeros(1, 1, 60)),
        lambda model: model(torch.tensor([[5]]), input_ids=torch.tensor([[5]])),
        lambda model: model(torch.tensor([[5]]), **{CACHE: model(**prompts(2, 2))[CACHE]}),
    ],
)
@torch.no_grad()
def test_bad_calls_raise_what_they_did(call):
    plain, fast = pair()
    with pytest.raises((ValueError, IndexError, RuntimeError, TypeError)) as expected:
        call(plain)
    with pytest.raises(expected.type):
        call(fast)
