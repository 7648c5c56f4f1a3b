"""The command line's grammar. It imports nothing heavy, so that --help is instant."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from feedbench.actors.contracts.names import FORMATS, MODALITIES


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\nSee {self.prog} --help.\n")


def _flag(group: Any, name: str, help: str) -> None:
    group.add_argument(name, action="store_true", default=None, help=help)


def _prepare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--modality", choices=MODALITIES, help="default text")
    add(
        "--input",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="files, folders, globs, URLs or a hub data set (./data)",
    )
    add("--formats", nargs="+", action="extend", choices=FORMATS, metavar="F", help=f"of {', '.join(FORMATS)} (all)")
    add("--output-dir", metavar="DIR", help="a folder or an s3:// URI (data-output)")
    add("--shards", type=int, metavar="N", help="how many equal shards (64 or more)")
    add("--shard-size", type=int, metavar="SAMPLES", help="or the most samples in one")
    add("--limit", type=int, metavar="SAMPLES", help="take only the first so many")
    add("--text-field", metavar="NAME", help="the field or column with the text (text, txt or caption)")
    add("--tokenizer", metavar="NAME|DIR", help="saved beside the data (gpt2)")
    add("--seq-len", type=int, metavar="N", help="tokens in a sample of the tokens modality (1024)")
    add("--on-bad-sample", choices=("fail", "skip"), help="stop at a bad sample, or list it and go on (fail)")
    add("--node-timeout", type=float, metavar="SECONDS", help="how long to wait for a node with a free CPU (900)")
    _flag(parser, "--force", "write the data again, even if it is up to date")


def _grid(parser: argparse.ArgumentParser, command: str) -> None:
    is_audit = command == "audit"
    parser.add_argument("job", nargs="?", metavar="JOB.yaml", help="a job file; flags override it")
    axes = parser.add_argument_group("the grid (each takes one or more values)")

    def axis(name: str, metavar: str, help: str, **more: Any) -> None:
        axes.add_argument(name, nargs="+", action="extend", metavar=metavar, help=help, **more)

    axis("--loader", "L", "webdataset, streaming, ray, hf, hf-map, litdata, arrow, or your file.py:fn")
    axis("--dataset", "M", f"of {', '.join(MODALITIES)} (all that are prepared)")
    axis("--batch-size", "N", "for each rank (64)", type=int)
    axis("--num-workers", "N", "for each rank (4)", type=int)
    axis("--ranks", "N", "DDP ranks (the GPUs of one node, or 1)", type=int)
    _flag(axes, "--all", "every loader and prepared data set, at batch sizes 32, 64 and 128")

    trial = parser.add_argument_group("each trial")
    add = trial.add_argument
    add("--epochs", type=int, metavar="N", help=f"default {2 if is_audit else 3}")
    add("--max-batches", type=int, metavar="N", help="cut each epoch short")
    add("--repeats", type=int, metavar="N", help=f"in fresh processes ({1 if is_audit else 3})")
    _flag(trial, "--smoke-test", "20 batches, 1 epoch, 1 repeat")
    add("--no-shuffle", dest="shuffle", action="store_false", default=None, help="read in stored order")
    _flag(trial, "--drop-last", "drop each rank's short batch")
    add("--seed", type=int, metavar="N", help="default 0")
    add("--seq-len", type=int, metavar="N", help="tokens that a text is cut or padded to (128)")
    add("--stall-timeout", type=float, metavar="SECONDS", help="stop a trial that makes no progress (300)")

    own = parser.add_argument_group("your own code")
    own.add_argument("--samples", type=int, metavar="N", help="the loader brings its own data, of N samples")
    own.add_argument("--id-key", metavar="KEY", help="the key, or position in a tuple, of a batch's ids (id)")
    own.add_argument("--transform", metavar="file.py:fn", help="in place of the shared transform")

    where = parser.add_argument_group("where")
    where.add_argument("--data-dir", metavar="DIR", help="prepare's --output-dir (data-output)")
    where.add_argument("--output-dir", metavar="DIR", help="for the results (results/raw)")

    # An audit takes the flags that only bear on speed, so that the line of a run can be audited as it is.
    def speed(group: Any, name: str, help: str, **more: Any) -> None:
        group.add_argument(name, help=argparse.SUPPRESS if is_audit else help, default=None, **more)

    speed(trial, "--step", "train, forward, none, or sleep:MS in place of a GPU (train)", metavar="STEP")
    speed(trial, "--cache", "the page cache before each trial (warm)", choices=("warm", "cold"))
    speed(trial, "--profile", "write Chrome traces of 5 batches", action="store_true")
    speed(trial, "--diagnose", "also time each loader alone, cold and warm", action="store_true")
    speed(own, "--model", "gpt2, resnet18, clip, tiny, or file.py:fn", metavar="MODEL")
    speed(where, "--pushgateway", "for live gauges (localhost:9091)", metavar="HOST:PORT")
    speed(where, "--nodes", "the most nodes to use (all)", type=int, metavar="N")
    speed(where, "--gpus-per-node", "ask the autoscaler for --nodes such nodes", type=int, metavar="N")
    speed(where, "--node-timeout", "how long to wait for nodes (900)", type=float, metavar="SECONDS")

    _flag(parser, "--dry-run", "show the grid and what it needs, and run nothing")
    if command == "tune":
        parser.add_argument("--min-shuffle-score", type=float, metavar="X", help="the floor on shuffle quality (0.1)")
    else:
        _flag(parser, "--resume", "finish the latest run of this job")
    if is_audit:
        _flag(parser, "--check-resume", "stop mid-epoch, save, and restore in a new process, twice")
        _flag(parser, "--strict", "warnings fail too")


def parse(arguments: Sequence[str] | None) -> dict[str, Any]:
    about = "Find the data loader and settings that keep your GPUs fed, and check that it delivers the right samples."
    parser = _Parser(prog="feedbench", description=about)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, help: str) -> argparse.ArgumentParser:
        usage = "%(prog)s [JOB.yaml] [options]" if name in ("run", "audit", "tune") else None
        added = commands.add_parser(name, help=help, description=f"{help[0].upper()}{help[1:]}.", usage=usage)
        if name != "prepare":
            added.add_argument("--json", action="store_true", help="one JSON document on stdout, all else on stderr")
        return added

    doctor = command("doctor", "check in about a minute that this machine or cluster is fit to measure on")
    doctor.add_argument("--data-dir", metavar="DIR", help="to be read from every node (data-output)")
    doctor.add_argument("--output-dir", metavar="DIR", help="to be written, and seen from every node (results/raw)")
    doctor.add_argument("--node-timeout", type=float, metavar="SECONDS", help="how long to wait for nodes")
    _prepare(command("prepare", "write your data as shards in each loader's format"))
    _grid(command("run", "time and audit a grid of loaders and settings"), "run")
    _grid(command("audit", "check in seconds that loaders deliver the right samples"), "audit")
    report = command("report", "show the latest run's results again")
    report.add_argument("dir", nargs="?", metavar="DIR", help="an output folder, or one run's folder (results/raw)")
    report.add_argument("--html", metavar="FILE", help="write a page that opens offline")
    report.add_argument("--csv", metavar="FILE", help="write a row for each cell")
    _grid(command("tune", "search for the cheapest settings that keep the device fed"), "tune")
    compare = command("compare", "exit 1 if a new run is slower than an old one, or has new findings")
    compare.add_argument("old", metavar="OLD_DIR")
    compare.add_argument("new", metavar="NEW_DIR")
    return vars(parser.parse_args(arguments))
