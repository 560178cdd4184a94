"""Gradients through the public functions, eager and compiled, against plain PyTorch."""

from functools import partial

import pytest
import torch
from torch.autograd import gradcheck
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ferrule
import ferrule._torch

SHAPE, MASK, BIAS = (2, 3, 2, 3, 5), (2, 3, 1, 1, 5), (2, 1, 2, 3, 5)


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture(params=["eager", "compiled"])
def wrap(request):
    if request.param == "eager":
        return lambda function: function
    return partial(torch.compile, fullgraph=True, dynamic=True, backend="aot_eager")


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def gradients(function, inputs):
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    loss = sum((out * torch.arange(out.numel()).view(out.shape).cos()).sum() for out in outputs)
    return (*outputs, *torch.autograd.grad(loss, inputs))


def plain_dropout(scores, p=0.4, seed=3):
    """PyTorch's arithmetic under Ferrule's mask."""
    kept = ferrule.softmax_dropout(torch.zeros(scores.shape), p, seed=seed) != 0
    return scores.softmax(-1) * kept / (1 - p)


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("function", [ferrule.softmax, ferrule.log_softmax])
def test_gradcheck_softmax(function, dim):
    assert gradcheck(partial(function, dim=dim), leaves((3, 4, 17)))


def test_log_softmax_gives_pytorchs_cross_entropy(wrap):
    labels = torch.tensor([3, 0, 36, 9])
    (x,) = leaves((4, 37), dtype=torch.bfloat16)
    hidden = torch.zeros(37, dtype=x.dtype).index_fill(0, torch.tensor([1, 20]), -torch.inf)

    def ours(x):
        return functional.nll_loss(ferrule.log_softmax(x + hidden, dtype=torch.float32), labels)

    plain = gradients(lambda x: functional.cross_entropy((x + hidden).float(), labels), [x])
    assert_close(gradients(wrap(ours), [x]), plain)


@pytest.mark.parametrize("shape", [(2, 3, 5), (5, 3)])
def test_gradcheck_causal_softmax(shape):
    assert gradcheck(ferrule.causal_softmax, leaves(shape))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(("p", "is_training"), [(0, True), (0.4, True), (0.4, False), (1, True)])
@pytest.mark.parametrize("addends", [(MASK, BIAS), ((3, 1), SHAPE)])
def test_gradcheck_softmax_dropout(p, is_training, inplace, addends):
    def function(x, mask, bias):
        return ferrule.softmax_dropout(x * 1, p, is_training, mask, bias, inplace, seed=1, offset=2)

    assert gradcheck(function, leaves(SHAPE, *addends), fast_mode=True)


@pytest.mark.parametrize("wanted", range(3))
@pytest.mark.parametrize("inplace", [False, True])
def test_each_gradient_alone(wrap, wanted, inplace):
    def ours(x, mask, bias):
        return ferrule.softmax_dropout(x * 1, 0.4, True, mask, bias, inplace, seed=3)

    inputs = [x.requires_grad_(i == wanted) for i, x in enumerate(leaves(SHAPE, MASK, BIAS))]
    results = [wrap(ours)(*inputs), plain_dropout(sum(inputs))]
    assert_close(*(torch.autograd.grad(y.square().sum(), inputs[wanted]) for y in results))


@pytest.mark.parametrize("p", [0.0, 0.4])
def test_overwriting_a_view(wrap, p):
    """The result, the overwritten slice and the rest of its base all carry their gradients."""

    def ours(x, bias):
        base = x * 2
        return ferrule.softmax_dropout(base[:, 1:], p, bias=bias, inplace=True, seed=3), base

    def plain(x, bias):
        scores = 2 * x[:, 1:] + bias
        return plain_dropout(scores, p), torch.cat([2 * x[:, :1], scores.softmax(-1)], 1)

    inputs = leaves((4, 6), (5,))
    assert_close(gradients(wrap(ours), inputs), gradients(plain, inputs))


def test_inplace_spares_a_leaf_and_its_views(wrap):
    (x,) = leaves((4, 6))
    before = x.detach().clone()
    for prepare in (lambda x: x, lambda x: x[1:], lambda x: (x[:1] * 1).expand(3, 6)):
        wrap(lambda x, f=prepare: ferrule.unicore.softmax_dropout(f(x), 0.1))(x).sum().backward()
    assert torch.equal(x, before)


def test_inplace_spares_a_view_that_autograd_would_not_let_it_write(wrap):
    def layer(x):
        return ferrule.softmax_dropout((x * 1).chunk(2)[1], 0.4, inplace=True, seed=3)

    inputs = leaves((4, 6))
    assert_close(gradients(wrap(layer), inputs), gradients(lambda x: plain_dropout(x[2:]), inputs))


def test_a_later_write_to_the_probabilities_is_noticed():
    scores = leaves((4, 6))[0] * 1
    result = ferrule.softmax_dropout(scores, 0.4, inplace=True)
    scores.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("inplace", [False, True])
def test_only_the_probabilities_and_a_seed_are_kept(inplace):
    x, mask, bias = leaves(SHAPE, MASK, BIAS, dtype=torch.bfloat16)
    scores, kept = x * 1, {}

    def note(tensor):
        kept[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        ferrule.softmax_dropout(scores, 0.1, True, mask, bias, inplace)
    assert sorted(kept.values()) == [8, x.nbytes]
    assert (scores.data_ptr() in kept) == inplace


def test_the_incoming_gradient_is_left_alone():
    (x,) = leaves((6, 6))
    for grad in (torch.randn(6, 6).double().T, torch.randn(6).double().expand(6, 6)):
        before = grad.clone()
        results = (ferrule.softmax_dropout(x, 0.4, seed=3) + x, plain_dropout(x) + x)
        assert_close(*(torch.autograd.grad(y, x, grad) for y in results))
        assert torch.equal(grad, before)


def test_a_padded_row_leaves_a_shared_bias_finite():
    x, bias = leaves((3, 5), (5,))
    mask = torch.tensor([[0], [-torch.inf], [0]])
    ours, reference = (
        gradients(lambda x, bias, f=f: f(x, 0.0, True, mask, bias), (x, bias))
        for f in (ferrule.softmax_dropout, ferrule.reference.softmax_dropout)
    )
    assert_close(ours, reference)
    assert not ours[1][1].any()


def test_a_seed_that_changes_before_the_backward_pass():
    (x,) = leaves((6, 6))
    seed = torch.tensor(3)
    result = ferrule.softmax_dropout(x, 0.4, seed=seed)
    seed += 1
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (result, plain_dropout(x))))


def test_seeds_repeat_and_calls_differ(wrap):
    (x,) = leaves((20, 20))
    twice = wrap(lambda x: [ferrule.softmax_dropout(x, 0.5) for _ in range(2)])
    runs = []
    for _ in range(2):
        torch.manual_seed(5)
        runs.append(torch.stack(twice(x) + twice(x)))
    assert torch.equal(*runs)
    assert len(runs[0].unique(dim=0)) == 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    def layer(x, bias):
        return ferrule.unicore.softmax_dropout(x * 2, 0.5, bias=bias).square()

    results = []
    for run in (layer, partial(checkpoint, layer, use_reentrant=reentrant)):
        torch.manual_seed(1)
        inputs = leaves((20, 20), (20,))
        output = run(*inputs)
        output.sum().backward()
        results.append([output, *(x.grad for x in inputs)])
    assert_close(*results, rtol=0, atol=0)


def test_autocast_with_a_float32_bias(wrap):
    def attention(softmax_dropout, x, bias):
        with torch.autocast("cpu", torch.bfloat16):
            return softmax_dropout(x @ x.T, 0.0, True, None, bias)

    inputs = leaves((9, 4), (9,), dtype=torch.float32)
    ours = gradients(wrap(partial(attention, ferrule.softmax_dropout)), inputs)
    plain = gradients(partial(attention, ferrule.reference.softmax_dropout), inputs)
    assert_close(ours, plain, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(33,), (3, 33)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RMSNorm", {}),
        ("LayerNorm", {"eps": 0.1}),
        ("LayerNorm", {"bias": False}),
        ("RMSNorm", {"elementwise_affine": False}),
    ],
)
def test_norm_modules_stand_in_for_pytorchs(wrap, name, options, shape, dtype):
    theirs = getattr(torch.nn, name)(shape, **options)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours = getattr(ferrule.nn, name)(shape, **options)
    ours.load_state_dict(theirs.state_dict())
    (x,) = leaves((5, 3, 33), dtype=dtype)
    got = gradients(lambda x, *_: wrap(ours)(x), [x, *ours.parameters()])
    wanted = gradients(lambda x, *_: theirs(x.float()).to(dtype), [x, *theirs.parameters()])
    assert_close(got, wanted)


@pytest.mark.parametrize("width", [2, 100, 9000])
def test_a_constant_rows_gradient_does_not_depend_on_the_constant(width):
    grad = torch.randn(width)
    rows = (torch.full((width,), value) for value in (0.0, 2.0**100))
    assert_close(*(ferrule.layer_norm_backward(grad, x) for x in rows))


def test_rms_norms_default_eps_is_pytorchs():
    x = torch.full((4,), 1e-3, dtype=torch.bfloat16)
    modules = (kind.RMSNorm(4, dtype=x.dtype) for kind in (ferrule.nn, torch.nn))
    assert_close(*(module(x) for module in modules))


def test_a_wider_result(wrap):
    inputs = leaves((5, 7), dtype=torch.bfloat16)
    ours = wrap(partial(ferrule.softmax, dim=0, dtype=torch.float32))
    assert_close(gradients(ours, inputs), gradients(lambda x: x.float().softmax(0), inputs))


@pytest.mark.parametrize(
    "function",
    [
        ferrule.softmax,
        ferrule.causal_softmax,
        ferrule.rms_norm,
        lambda x: ferrule.softmax_dropout(x, 0.1),
    ],
)
def test_a_second_derivative_raises(function):
    (x,) = leaves((3, 3), dtype=torch.float32)
    with pytest.raises(ferrule.UnsupportedError, match="second derivative"):
        torch.autograd.grad(function(x).sum(), x, create_graph=True)


def test_one_compilation_serves_every_shape():
    def layer(x, bias):
        return ferrule.softmax(ferrule.causal_softmax(x), 0) + ferrule.softmax_dropout(
            x, 0.4, bias=bias, seed=3
        )

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for index, (queries, keys) in enumerate([(3, 5), (7, 40)]):
        inputs = leaves((queries, keys), (keys,))
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_close(gradients(compiled, inputs), gradients(layer, inputs))


def test_compiled_writes_to_views():
    def step(qkv, caches, index, table):
        query, key, value = qkv.unbind(1)
        ferrule.rotary_embedding(index, query, key, 4, table, True)
        ferrule.reshape_and_cache_flash(key, value, caches[0], caches[1], index, "fp8", 2.0)
        ferrule.softmax(query, out=query)
        ferrule.causal_softmax(key, out=value)

    inputs = [torch.randn(3, 3, 2, 4), torch.zeros(2, 1, 4, 2, 4, dtype=torch.uint8)]
    inputs += [torch.tensor([3, 0, 1]), torch.randn(4, 4)]
    copies = [tensor.clone() for tensor in inputs]
    step(*inputs)
    torch.compile(step, fullgraph=True)(*copies)
    assert_close(copies, inputs, rtol=0, atol=0)
    with pytest.raises(ferrule.UnsupportedError, match="query requires a gradient"):
        torch.compile(step, backend="eager")(inputs[0].requires_grad_() * 1, *inputs[1:])


def registered_calls():
    x, mask, bias = leaves(SHAPE, MASK, BIAS, dtype=torch.float32)
    g, y, seed = torch.randn(SHAPE), torch.rand(SHAPE), torch.tensor(1)
    heads, index = torch.randn(3, 2, 4), torch.arange(3)
    caches = [torch.zeros(1, 4, 2, 4) for _ in range(2)]
    column = torch.randn(5)
    yield "softmax_with_gradient", (x, 1, torch.float64)
    yield "causal_softmax_with_gradient", (x,)
    yield "softmax_dropout_with_gradient", (x, mask, bias, 0.3, True, seed, None)
    yield "softmax_dropout_with_gradient", (x, None, bias, 0.3, False, None, None)
    yield "rms_norm_with_gradient", (x, None, 1e-5)
    yield "layer_norm_with_gradient", (x, *leaves((5,), (5,), dtype=torch.float32), 1e-5)
    yield "softmax", (g, -1, None, y.clone())
    yield "log_softmax", (g, -1, None, y.clone())
    yield "log_softmax_backward", (g, -y, 0, y.clone())
    yield "causal_softmax", (g, y.clone())
    yield "softmax_dropout", (g, 0.3, True, None, y, False, seed, seed, None, y.clone())
    yield "rms_norm", (g, column, 1e-5, y.clone())
    yield "layer_norm", (g, None, None, 1e-5, y.clone())
    yield "rms_norm_backward", (g, y, column, 1e-5, y.clone(), column.clone())
    yield "layer_norm_backward", (g, y, None, 1e-5, y.clone(), None, column.half())
    yield "softmax_backward", (g, y, 0, y.clone())
    yield "causal_softmax_backward", (g, y, y.clone())
    yield "softmax_dropout_backward", (g, y, 0.3, True, seed, seed, y.clone(), None, column.clone())
    yield (
        "rotary_embedding",
        (index, heads.clone(), heads.clone(), 4, torch.randn(3, 4), True, 0, False),
    )
    yield "reshape_and_cache_flash", (heads, heads, *caches, index, "auto", None, None)
    write = (*caches, index, "auto", None, None)
    yield (
        "rope_and_cache",
        (index, heads.clone(), heads.clone(), heads, torch.randn(3, 4), True, *write),
    )
    sequences = (torch.zeros(3, 1, dtype=torch.int32), index + 1, None)
    scoring = (None, True, 2, None, None, "auto", None, None)
    yield (
        "paged_attention",
        (heads, *caches, *sequences, *scoring, True, heads.clone(), torch.zeros(3, 2)),
    )
    yield "fused_add_rms_norm", (g.clone(), y.clone(), None, 1e-5)
    yield "silu_and_mul", (heads, torch.zeros(3, 2, 2))
    yield "gelu_and_mul", (heads, "tanh", torch.zeros(3, 2, 2))
    yield "gelu", (heads, "none", heads.clone())
    yield "linear", (heads, torch.randn(4, 4), None, heads.clone())
    yield "sample", (heads[:, 0], seed.float(), seed + 1, seed.float(), seed, seed, index.clone())


def test_opcheck():
    calls = list(registered_calls())
    assert dict(calls).keys() >= ferrule._torch.registry.OPERATORS.keys()
    for name, arguments in calls:
        torch.library.opcheck(getattr(torch.ops.ferrule, name).default, arguments)


@pytest.mark.parametrize("norm", [ferrule.rms_norm, ferrule.layer_norm])
@pytest.mark.parametrize(
    ("x_scale", "grad_scale", "mean"),
    [(1e10, 1e30, 0), (1e-6, 1e-36, 0), (1e-11, 1e-33, 0), (1, 1, 2)],
)
def test_a_norms_extreme_row_is_right_and_leaves_its_neighbours_bits(
    norm, x_scale, grad_scale, mean
):
    def gradient(function, x, grad):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(function(x), x, grad)[0]

    ours = partial(norm, eps=0)
    plain = partial(getattr(torch.nn.functional, norm.__name__), normalized_shape=[100], eps=0)
    x, grad = torch.randn(2, 9, 100, generator=torch.Generator().manual_seed(0))
    before = gradient(ours, x, grad)
    x[4] = x[4] * x_scale + mean
    grad[4] *= grad_scale
    after = gradient(ours, x, grad)
    exact = gradient(plain, x.double(), grad.double())
    assert (after[4] - exact[4]).norm() < 1e-6 * exact[4].norm()
    after[4] = before[4]
    assert torch.equal(after, before)
