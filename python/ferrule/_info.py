"""`ferrule info`: what this installation runs on."""

import platform
from pathlib import Path

import ferrule
from ferrule import _native


def describe() -> dict[str, str]:
    return {
        "version": ferrule.__version__,
        "back ends": ", ".join(map(_with_devices, ferrule.backends())),
        "processor": _processor(),
        "SIMD target": ferrule.cpu_target(),
        "usable targets": ", ".join(ferrule.cpu_targets()),
        "threads": str(ferrule.num_threads()),
    }


def _with_devices(backend: str) -> str:
    if backend == "cpu":
        return backend
    try:
        count = _native.device_count(backend)
    except ferrule.UnsupportedError as error:
        return f"{backend}: {str(error).partition(': ')[2]}"
    return f"{backend}: {count} {'NPU' if backend == 'ascend' else 'GPU'}{'s' * (count > 1)}"


def _processor() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
