"""Back ends, threads and SIMD targets."""

from ferrule import _native


def backends() -> list[str]:
    """Return the back ends that this installation was built with, whether or not they can run."""
    return _native.backends()


def synchronize() -> None:
    """Wait for every GPU or NPU that Ferrule has used.

    Raises:
        IndexError: A call from this thread skipped a token for its bad position or slot.
    """
    _native.synchronize()


def num_threads() -> int:
    """Return how many threads a call may use. PyTorch's tensors follow PyTorch's own setting."""
    return _native.num_threads()


def set_num_threads(count: int) -> None:
    """Set that number. 0 restores the default: $FERRULE_NUM_THREADS, or else every allowed CPU."""
    _native.set_num_threads(count)


def cpu_targets() -> list[str]:
    """Return the SIMD targets that this build can run on this CPU, best first."""
    return _native.cpu_targets()


def cpu_target() -> str:
    """Return the SIMD target in use, by default the best."""
    return _native.cpu_target()


def set_cpu_target(name: str) -> None:
    """Run on another of `cpu_targets()`. Call it only while no operator runs."""
    _native.set_cpu_target(name)
