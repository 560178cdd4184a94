"""One description an operator: its formula, cases and traffic.

The tests, `ferrule check` and `ferrule bench` all run from these.
"""

from ferrule._specs import reshape_and_cache_flash, rotary_embedding, softmax, softmax_dropout

SPECS = {
    spec.name: spec
    for spec in (
        softmax.SOFTMAX,
        softmax.CAUSAL_SOFTMAX,
        softmax_dropout.SPEC,
        rotary_embedding.SPEC,
        reshape_and_cache_flash.SPEC,
    )
}
