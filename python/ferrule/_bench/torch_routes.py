"""Ferrule through autograd and through torch.compile, beside PyTorch on the same route."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ferrule._bench import peer_torch
from ferrule._bench.contender import Contender, Peers, as_users_call, is_near
from ferrule._bench.heat import Heat
from ferrule._specs.mirror import as_arrays
from ferrule._specs.spec import Case, Spec

Forward = Callable[[], Any]


def compile_call(run: Forward) -> Forward:
    def call() -> Any:
        return run()

    # Each has code of its own, or it would first try the others' guards.
    call.__code__ = call.__code__.replace()
    return torch.compile(call, dynamic=False, fullgraph=True)


def step(forward: Forward, leaves: Sequence[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(forward(), leaves, grad)


def autograd(spec: Spec, case: Case, peers: Peers) -> Heat:
    """Forward and backward, where both sides allocate their results."""
    heat = Heat(spec, case, "autograd")
    arguments = {k: v for k, v in peer_torch.as_tensors(heat.arguments).items() if k != "out"}
    leaves = [
        v.requires_grad_() for k, v in arguments.items() if torch.is_tensor(v) and k != "mask"
    ]
    grad = torch.randn(leaves[0].shape).to(leaves[0].dtype)

    def entered(name: str, forward: Forward, agrees: Callable[[], bool]) -> Contender:
        return Contender(name, partial(step, forward, leaves, grad), agrees=agrees)

    def plain(**changes: float) -> Forward:
        return peer_torch.differentiable(spec.name, **arguments | changes)

    def agrees() -> bool:
        undropped = {"dropout_prob": 0.0} if "dropout_prob" in arguments else {}
        ours, theirs = (
            step(forward, leaves, grad)[0].double().numpy()
            for forward in (as_users_call(spec, arguments | undropped), plain(**undropped))
        )
        return is_near(ours, theirs)

    def ways() -> Iterator[Contender]:
        yield entered("torch", plain(), agrees)
        if "torch_compile" in peers:
            torch.compiler.reset()
            yield entered("torch.compile", compile_call(plain()), agrees)

    heat.ours.append(entered("torch", as_users_call(spec, arguments), agrees))
    heat.admit("torch", ways)
    for contender in heat.theirs:
        contender.run()
    return heat


def compiled(spec: Spec, case: Case, peers: Peers) -> Heat:
    """Both sides are compiled, so both pay for entering compiled code."""
    torch.compiler.reset()
    heat = Heat(spec, case, "compiled")

    def ways() -> Iterator[Contender]:
        own = getattr(peers["torch_compile"], spec.name, lambda **_: ())
        if contenders := list(own(**heat.arguments)):
            yield from contenders
            return
        for name in sorted({"torch", "transformers"} & peers.keys()):
            for eager in getattr(peers[name], spec.name, lambda **_: ())(**heat.arguments):
                run = compile_call(eager.run)
                run()
                yield replace(eager, name="torch.compile", run=run)

    heat.admit("torch.compile", ways)
    ours = compile_call(as_users_call(spec, peer_torch.as_tensors(heat.arguments)))
    if spec.name != "sample":  # Which draws another seed.
        heat.check(Contender("Compiled Ferrule", ours, lambda: as_arrays(ours())))  # type: ignore[arg-type, return-value]
    ours()
    heat.ours.append(Contender("torch", ours))
    return heat
