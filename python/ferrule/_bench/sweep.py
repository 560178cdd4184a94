"""`ferrule bench --sweep`: freshly drawn cases, on each route that a call can take."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from ferrule._bench import on_cpu
from ferrule._bench.contender import Peers
from ferrule._bench.heat import Heat
from ferrule._bench.report import Result
from ferrule._bench.timing import ROUNDS
from ferrule._specs import SPECS
from ferrule._specs.draw import Draw
from ferrule._specs.spec import Case, Spec

Route = Callable[[Spec, Case, Peers], Heat]

# A case that wins by less after one round gets the others too.
_CLEAR_WIN = 1.5


def draw_cases(
    specs: Sequence[Spec], seed: int, count: int, peers: Peers
) -> Iterator[tuple[Spec, Case, Callable[[], Result]]]:
    """A case depends on the seed, its operator and its number alone."""
    for spec in specs:
        routes = _routes(spec, peers)
        for number in range(count):
            case = spec.draw(Draw(f"{seed} {spec.name} {number}"))
            yield spec, case, partial(_measure, routes[number % len(routes)], spec, case, peers)


def _routes(spec: Spec, peers: Peers) -> list[Route]:
    """Return the routes that an operator's cases take in turn."""
    routes: list[Route] = [on_cpu.direct_calls] * 4
    if "torch" in peers and not spec.name.endswith("_backward"):
        from ferrule._bench import torch_routes

        if f"{spec.name}_backward" in SPECS:
            routes[1] = torch_routes.autograd
        if "torch_compile" in peers:
            routes[3] = torch_routes.compiled
    return routes


def _measure(route: Route, spec: Spec, case: Case, peers: Peers) -> Result:
    heat = route(spec, case, peers)
    result = heat.run(1)
    return result if (result.speedup or _CLEAR_WIN) >= _CLEAR_WIN else heat.run(ROUNDS - 1)
