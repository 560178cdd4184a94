"""`ferrule info`: what this installation runs on."""

import platform
from pathlib import Path

import ferrule


def describe() -> dict[str, str]:
    return {
        "version": ferrule.__version__,
        "back ends": "cpu",
        "processor": _processor(),
        "SIMD target": ferrule.cpu_target(),
        "usable targets": ", ".join(ferrule.cpu_targets()),
        "threads": str(ferrule.num_threads()),
    }


def _processor() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
