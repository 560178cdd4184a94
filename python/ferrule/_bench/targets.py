"""What each inference operator aims for on an H100."""

from ferrule._specs.spec import Arguments, Spec

_LARGE_BYTES = 2**27  # With less, the launch is too much of the time to near the limit.
_LARGEST_DECODE_BATCH = 256


def h100_targets(spec: Spec, arguments: Arguments) -> dict[str, float]:
    """Return the least speed-up over each of some peers, "fastest peer" and "limit"."""
    large = spec.bytes_moved(**arguments) >= _LARGE_BYTES
    match spec.name:
        case "paged_attention" if "cu_seqlens_q" in arguments:
            return {"SDPA flash": 1}
        case "paged_attention" if large:
            return {"limit": 0.85, "fastest peer": 1}
        case "rms_norm" | "layer_norm" | "fused_add_rms_norm" if large:
            return {"limit": 0.9}
        case "silu_and_mul" | "gelu_and_mul" | "gelu" if large:
            return {"limit": 0.9}
        case "rope_and_cache" if len(arguments["positions"]) <= _LARGEST_DECODE_BATCH:
            return {"two calls": 1.5}
        case "sample":
            return {"torch": 5, "FlashInfer": 2}
    return {}
