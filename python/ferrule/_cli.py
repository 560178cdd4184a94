"""The `ferrule` command."""

import argparse
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import ferrule
from ferrule._bench import PEERS, bench
from ferrule._check import check
from ferrule._info import describe
from ferrule._specs import SPECS


def _operator(name: str) -> str:
    if name not in SPECS:
        raise argparse.ArgumentTypeError(f"'{name}' is not one of {', '.join(SPECS)}")
    return name


def _thread_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 1024:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number from 1 to 1024")
    return int(text)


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
    running.add_argument("--threads", type=_thread_count, help="by default, every allowed CPU")
    running.add_argument("--target", choices=ferrule.cpu_targets(), help="by default, the best")

    parser = argparse.ArgumentParser(prog="ferrule", description="Inspect, check and time Ferrule.")
    parser.add_argument("--version", action="version", version=ferrule.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the back ends, SIMD target and threads")
    commands.add_parser("check", parents=[running], help="check every operator against f64")
    timing = commands.add_parser(
        "bench", parents=[running], help="time operators beside their peers and the copy limit"
    )
    timing.add_argument("--match", default="", metavar="TEXT", help="only cases named with this")
    timing.add_argument(
        "--skip", action="append", default=[], choices=PEERS, help="leave a peer out"
    )
    timing.add_argument("--json", action="store_true", help="print JSON in place of the table")
    timing.add_argument("--plot", type=_plot_path, metavar="FILE", help="also draw the results")
    return parser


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
        return 0 if check(specs) else 1

    cases = [(s, case) for s in specs for case in s.benchmarks() if options.match in case.name]
    if not cases:
        parser.error(f"no case has '{options.match}' in its name")
    bench(cases, skip=options.skip, as_json=options.json, plot=options.plot)
    return 0
