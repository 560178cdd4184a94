"""The emulator catches each fault of tests/emulator/planted_faults.cu."""

import subprocess

import pytest

PAST_LIMITS = "past the vendor's limits"


@pytest.mark.parametrize(
    ("fault", "on_nvidia", "on_metax"),
    [
        ("none", None, None),
        ("missing_barrier", "wrong sums", "wrong sums"),
        ("unwritten_shared", "wrong sums", "wrong sums"),
        ("unfinished_copy", "wrong sums", "wrong sums"),
        ("matrix_not_shared", "not in shared memory", "not in shared memory"),
        ("assumes_32_lanes", None, "wrong sums"),
        ("misaligned_access", "misaligned address", "misaligned address"),
        ("divergent_barrier", "warps diverge", "warps diverge"),
        ("divergent_shuffle", "lanes diverge", "lanes diverge"),
        ("too_many_threads", PAST_LIMITS, PAST_LIMITS),
        ("too_many_blocks", PAST_LIMITS, PAST_LIMITS),
        ("80_kib_shared", None, PAST_LIMITS),
    ],
)
def test_planted_fault(native_command, fault, on_nvidia, on_metax):
    for backend, complaint in [("cuda", on_nvidia), ("metax", on_metax)]:
        command = [*native_command(f"planted_faults_{backend}"), fault]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        assert (run.returncode == 0) == (complaint is None), run.stderr
        assert (complaint or "") in run.stderr
