"""The `ferrule` command."""

import argparse
import importlib.util
import re
import secrets
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import ferrule
from ferrule._bench import (
    CPU_PEERS,
    GPU_PEERS,
    NPU_PEERS,
    bench,
    hold_peers_to,
    load_peers,
    on_cpu,
    report,
    sweep,
)
from ferrule._check import check
from ferrule._info import describe
from ferrule._specs import SPECS, ascend
from ferrule._specs.arena import QuickArena
from ferrule._specs.spec import Case, Spec, call_directly


def _operator(name: str) -> str:
    if name not in SPECS:
        raise argparse.ArgumentTypeError(f"'{name}' is not one of {', '.join(SPECS)}")
    return name


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 1024:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number from 1 to 1024")
    return int(text)


def _is_npu(device: str) -> bool:
    return device.startswith("npu")


def _device(text: str) -> str | None:
    """Return a PyTorch GPU or NPU that Ferrule runs on, or None for the CPU."""
    if text == "cpu":
        return None
    if not re.fullmatch(r"(cuda|npu)(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"'{text}' is not cpu, cuda, cuda:N, npu or npu:N")
    try:
        import torch

        if _is_npu(text):
            importlib.import_module("torch_npu")
        devices = torch.get_device_module(text)
        if not devices.is_available():
            kind = "NPU" if _is_npu(text) else "GPU"
            raise argparse.ArgumentTypeError(f"PyTorch {torch.__version__} finds no {kind}")
        devices.set_device(torch.device(text).index or 0)
        ferrule.softmax(torch.zeros(1, device=text))
    except (ImportError, RuntimeError) as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return text


def _part(text: str) -> slice:
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(f"'{text}' is not K/N, such as 1/4")
    return slice(int(found[1]) - 1, None, int(found[2]))


def _plot_path(text: str) -> Path:
    """Refuse now what would otherwise fail after the whole run."""
    path = Path(text).expanduser()
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("a plot needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"'{text}' does not end in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder '{path.parent}'")
    return path


def _parser() -> argparse.ArgumentParser:
    running = argparse.ArgumentParser(add_help=False)
    running.add_argument(
        "operators", nargs="*", type=_operator, metavar="OPERATOR", help="by default, all"
    )
    running.add_argument("--threads", type=_count, help="by default, every allowed CPU")
    running.add_argument("--target", choices=ferrule.cpu_targets(), help="by default, the best")

    running.add_argument("--device", type=_device, help="cpu, or as PyTorch names it: cuda, npu")

    parser = argparse.ArgumentParser(prog="ferrule", description="Inspect, check and time Ferrule.")
    parser.add_argument("--version", action="version", version=ferrule.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the back ends, SIMD target and threads")
    checking = commands.add_parser(
        "check", parents=[running], help="check every operator against f64"
    )
    checking.add_argument("--large", action="store_true", help="the cases that take gigabytes")
    checking.add_argument(
        "--part", type=_part, default=slice(None), metavar="K/N", help="only every Nth case"
    )
    timing = commands.add_parser(
        "bench",
        parents=[running],
        help="time operators beside their peers and the hardware's limit",
    )
    timing.add_argument("--match", default="", metavar="TEXT", help="only cases named with this")
    timing.add_argument(
        "--skip",
        action="append",
        default=[],
        choices=sorted({*CPU_PEERS, *GPU_PEERS, *NPU_PEERS}),
        help="leave a peer out",
    )
    timing.add_argument("--sweep", action="store_true", help="draw new cases; list the worst first")
    timing.add_argument("--seed", type=int, help="repeat the sweep that printed this")
    timing.add_argument(
        "--count", type=_count, default=8, metavar="N", help="a sweep's cases for each operator"
    )
    timing.add_argument("--json", action="store_true", help="print JSON in place of the table")
    timing.add_argument("--plot", type=_plot_path, metavar="FILE", help="also draw the results")
    return parser


def _check(specs: list[Spec], options: argparse.Namespace) -> bool:
    work = [(s, list(s.large_cases() if options.large else s.cases())[options.part]) for s in specs]
    work = [(spec, cases) for spec, cases in work if cases]
    if options.device is None:
        return check(work, call_directly, ferrule.cpu_target())
    import torch

    from ferrule._specs.mirror import executor_on

    execute = executor_on(torch.device(options.device))
    if _is_npu(options.device):
        work = [(ascend.with_own_mask(spec, execute), cases) for spec, cases in work]
    return check(work, execute, torch.get_device_module(options.device).get_device_name())


def _bench(specs: list[Spec], options: argparse.Namespace) -> bool:
    """Return whether any case matched."""
    left_out = options.skip + (hold_peers_to(options.target) if options.target else [])
    names: Sequence[str] = CPU_PEERS
    setting, measure = describe(), on_cpu.measure
    if options.device is not None:
        import torch

        from ferrule._bench.on_gpu import measure as measure_on

        names = NPU_PEERS if _is_npu(options.device) else GPU_PEERS
        processor = torch.get_device_module(options.device).get_device_name()
        setting = {"version": ferrule.__version__, "processor": processor}
        measure = partial(measure_on, torch.device(options.device))
    peers = load_peers(name for name in names if name not in left_out)
    setting |= {name: peer.VERSION for name, peer in peers.items()}

    if options.sweep:
        seed = secrets.randbelow(10**6) if options.seed is None else options.seed
        print(f"Drawing with --seed {seed}", file=sys.stderr)
        setting["seed"] = str(seed)
        cases = list(sweep.draw_cases(specs, seed, options.count, peers))
    else:
        cases = [
            (spec, case, partial(measure, spec, case, peers))
            for spec in specs
            for case in _fixed_cases(spec, options.device)
        ]
    cases = [entry for entry in cases if options.match in entry[1].name]
    if cases:
        table = report.worst_first if options.sweep else report.as_table
        bench(cases, setting, report.as_json if options.json else table, options.plot)
    return bool(cases)


def _fixed_cases(spec: Spec, device: str | None) -> Iterable[Case]:
    if device is None:
        return spec.benchmarks()
    return (
        case
        for case in spec.gpu_benchmarks()
        if not (_is_npu(device) and ascend.lacks(case.build(QuickArena)[1]))
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.command == "info":
        for name, value in describe().items():
            print(f"{name + ':':<16}{value}")
        return 0

    if options.threads:
        ferrule.set_num_threads(options.threads)
    if options.target:
        ferrule.set_cpu_target(options.target)
    specs = [SPECS[name] for name in options.operators or SPECS]
    if options.command == "check":
        return 0 if _check(specs, options) else 1
    options.sweep |= options.seed is not None
    if options.sweep and options.device is not None:
        parser.error("--sweep is for the CPU")
    if not _bench(specs, options):
        parser.error(f"no case has '{options.match}' in its name")
    return 0
