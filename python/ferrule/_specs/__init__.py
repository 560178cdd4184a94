"""One description an operator: its formula, cases and traffic.

The tests, `ferrule check` and `ferrule bench` all run from these.
"""

from ferrule._specs import (
    activation,
    fused,
    linear,
    log_softmax,
    norm,
    paged_attention,
    reshape_and_cache_flash,
    rotary_embedding,
    sample,
    softmax,
    softmax_backward,
    softmax_dropout,
)

SPECS = {
    spec.name: spec
    for spec in (
        softmax.SOFTMAX,
        softmax.CAUSAL_SOFTMAX,
        softmax_dropout.SPEC,
        rotary_embedding.SPEC,
        reshape_and_cache_flash.SPEC,
        softmax_backward.SOFTMAX,
        softmax_backward.CAUSAL_SOFTMAX,
        softmax_backward.SOFTMAX_DROPOUT,
        *log_softmax.SPECS,
        *norm.SPECS,
        *fused.SPECS,
        *activation.SPECS,
        linear.SPEC,
        paged_attention.SPEC,
        sample.SPEC,
    )
}
