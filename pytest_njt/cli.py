"""The `pytest-njt` command. `emulate`, `merge` and `diff` import no torch."""

import argparse
import io
import os
import sys
from collections import Counter
from collections.abc import Sequence

from pytest_njt import __version__
from pytest_njt.reporting import watched
from pytest_njt.reporting.diff import diff_reports, format_diff
from pytest_njt.reporting.html import write_html
from pytest_njt.reporting.merge import check_whole, merge_shards, read_shards
from pytest_njt.reporting.report import (
    OUTCOMES,
    ReportError,
    check_writable,
    is_all_skipped,
    printable,
    read_report,
    write_report,
)

SOMETHING_BROKE = 1
BAD_INPUT = 2
NOTHING_TESTED = 5


def main(argv: Sequence[str] | None = None) -> int:
    own, program = _without_program(list(sys.argv[1:] if argv is None else argv))
    arguments = _parser().parse_args(own, argparse.Namespace(program=program))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # messages hold any character; terminals don't
    try:
        return arguments.run(arguments)
    except ReportError as error:
        return _refuse(error)


def _without_program(words: list[str]) -> tuple[list[str], list[str]]:
    """Part our own words from a watched program and its arguments, some of which argparse would take for ours."""
    if words[:1] != ["watch"]:
        return words, []
    end = 1
    while end < len(words) and words[end].startswith("-") and words[end] != "--" and not words[end].startswith("-m"):
        end += 2 if words[end] in ("--known", "--import", "--scripts", "--report", "--html") else 1
    return words[:end], words[end + (words[end:][:1] == ["--"]) :]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pytest-njt",
        description="Watches a program, emulates a GPU, lists the ops, and works on reports. "
        "To run the op cases: pytest --njt-ops",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="{watch,emulate,list,show,merge,diff}")

    watch = commands.add_parser(
        "watch",
        help="run a program, and name the lines that PyTorch gets wrong",
        usage="%(prog)s [options] (PROGRAM | -m MODULE) [ARGS]",
        allow_abbrev=False,
    )
    watch.set_defaults(run=_watch)
    watch.add_argument("--all", action="store_true", help="check every call, and not ever fewer of those that repeat")
    watch.add_argument("--known", action="append", default=[], metavar="FILE", help="its entries excuse findings")
    watch.add_argument("--scripts", metavar="DIR", help="write a plain-torch repro of each finding")
    watch.add_argument("--report", metavar="FILE", help="write the JSON report")
    watch.add_argument("--html", metavar="FILE", help="write the HTML report")
    watch.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module that gives references for your own kernels and optimizers",
    )

    emulate = commands.add_parser("emulate", help="run a command with an emulated GPU under torch's CUDA build")
    emulate.set_defaults(run=_emulate)
    emulate.add_argument("--devices", type=int, choices=range(1, 17), default=1, metavar="N", help="from 1 to 16")
    emulate.add_argument(
        "--strict-reads", action="store_true", help="stop a call that reads outside a tensor, as one that writes there"
    )
    emulate.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as: pytest --njt-ops")

    listing = commands.add_parser("list", help="show the ops, an op's samples, or the known issues")
    listing.set_defaults(run=_list)
    listing.add_argument("what", nargs="?", default="ops", choices=("ops", "samples", "known"))
    listing.add_argument("ops", nargs="*", metavar="OP", help="op names or globs (default: all)")
    listing.add_argument("--check", default="forward", help="samples: of this check (default: forward)")
    listing.add_argument("--device", help="samples: on this device (default: cpu); known: those that apply on it")
    listing.add_argument("--dtype", help="samples: in this dtype (default: float32); known: those that apply in it")
    listing.add_argument("--level", default="default", help="samples: quick, default or full")
    listing.add_argument("--backend", help="ops, samples: those of this backend")
    listing.add_argument("--known", action="append", default=[], metavar="FILE", help="known: add this file's entries")
    listing.add_argument("--markdown", action="store_true", help="known: print a page with each bug's repro")
    listing.add_argument(
        "-p", dest="modules", action="append", default=[], metavar="MODULE", help="import it first, for its ops"
    )

    show = commands.add_parser("show", help="say how a kernel for an op is called, and print a stub to paste")
    show.set_defaults(run=_show_op)
    show.add_argument("op", metavar="OP", help="such as jagged.softmax or varlen.attention")
    show.add_argument(
        "-p", dest="modules", action="append", default=[], metavar="MODULE", help="import it first, for its ops"
    )

    merge = commands.add_parser("merge", help="join the reports of shards, or of watched programs, into one")
    merge.set_defaults(run=_merge)
    merge.add_argument("reports", nargs="+", metavar="REPORT", help="every shard's JSON report")
    merge.add_argument("-o", "--output", metavar="FILE", help="write the merged JSON report")
    merge.add_argument("--html", metavar="FILE", help="write the merged HTML report, even if it is partial")

    diff = commands.add_parser("diff", help="say what broke and what was fixed; exit 1 if a case broke or vanished")
    diff.set_defaults(run=_diff)
    diff.add_argument("old", metavar="OLD", help="the JSON report from before")
    diff.add_argument("new", metavar="NEW", help="the JSON report from after")
    diff.add_argument("--all", action="store_true", help="list every changed sample and vanished case")
    return parser


def _refuse(error: Exception) -> int:
    print(printable(f"pytest-njt: error: {error}"), file=sys.stderr)
    return BAD_INPUT


def _show(text: str) -> None:
    try:
        print(printable(text), flush=True)
    except BrokenPipeError:  # as with `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _watch(arguments: argparse.Namespace) -> int:
    from pytest_njt.command.watch import watch_program

    return watch_program(arguments)


def _emulate(arguments: argparse.Namespace) -> int:
    from njt_toolchain import BuildError
    from pytest_njt.emulator.command import run_emulated

    try:
        run_emulated(arguments.command, arguments.devices, strict_reads=arguments.strict_reads)
    except BuildError as error:
        return _refuse(error)


def _list(arguments: argparse.Namespace) -> int:
    from opdb.runtime.errors import UsageError
    from pytest_njt.command.listing import listing

    try:
        _show(listing(arguments))
    except UsageError as error:
        return _refuse(error)
    return 0


def _show_op(arguments: argparse.Namespace) -> int:
    from opdb.runtime.errors import UsageError
    from pytest_njt.command.describing import description
    from pytest_njt.command.listing import import_module

    try:
        for module in arguments.modules:
            import_module(module)
        _show(description(arguments.op))
    except UsageError as error:
        return _refuse(error)
    return 0


def _merge(arguments: argparse.Namespace) -> int:
    outputs = [path for path in (arguments.output, arguments.html) if path]
    taken = set(map(os.path.realpath, arguments.reports))
    for path in outputs:
        if os.path.realpath(path) in taken:
            raise ReportError(f"{path} is given twice, and writing it would lose a report; choose another output")
        taken.add(os.path.realpath(path))
        check_writable(path)
    shards = read_shards(arguments.reports)
    if not arguments.html:
        check_whole(shards, "--html draws it as it is")
    report = merge_shards(shards)
    if arguments.html:  # first, since a page is what shows how far a partial run got
        write_html(arguments.html, report)
    if arguments.output:
        check_whole(shards, f"wrote {arguments.html}, but not {arguments.output}")
        write_report(arguments.output, report)
    tally = Counter(record["outcome"] for record in report["cases"])
    written = " and ".join(outputs) or "nothing (use -o FILE or --html FILE)"
    outcomes = ", ".join(f"{tally[outcome]} {outcome}" for outcome in OUTCOMES)
    lines = watched.totals_in_words(report["watch"], "--all or --njt-watch-all") if "watch" in report else ()
    _show("\n".join([*lines, f"{'partial: ' * report['partial']}{outcomes}; wrote {written}"]))
    # No single shard fails for having skipped all of its cases, so the whole has to.
    is_of_shards = len(shards) > 1 and not watched.is_only_a_watch(report)
    return NOTHING_TESTED if is_of_shards and is_all_skipped(report["cases"]) else 0


def _diff(arguments: argparse.Namespace) -> int:
    old, new = read_report(arguments.old), read_report(arguments.new)
    diff = diff_reports(old, new)
    _show(format_diff(diff, old, new, every_sample=arguments.all))
    return SOMETHING_BROKE if diff.broke or diff.vanished else 0
