"""The command line's grammar, made from the settings' fields. It imports nothing heavy, so that --help is quick."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from feedbench.actors.contracts.job import Job
from feedbench.actors.contracts.settings import DEFAULT_OUTPUT_DIR, Settings
from feedbench.actors.loaders import BUILT_IN
from feedbench.actors.modalities import MODEL_IMPORTS
from feedbench.orchestrator.config.doctor_job import DoctorJob
from feedbench.orchestrator.config.prepare_job import PrepareJob
from feedbench.orchestrator.config.signatures import types_in
from feedbench.orchestrator.config.watch_job import WatchJob


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\nSee {self.prog} --help.\n")


def percent(text: str) -> float:
    return float(text.removesuffix("%"))


def _add_flags(parser: argparse.ArgumentParser, settings: type[Settings], command: str) -> None:
    """A flag that is not given is None, so that a job file's value or the field's default stands."""
    groups: dict[str | None, Any] = {None: parser}
    for name, setting in sorted(settings.described().items(), key=lambda item: "grid" not in str(item[1].group)):
        if not setting.is_flag_of(command):
            continue
        field = settings.model_fields[name]
        types, default = list(types_in(field.annotation)), setting.default_for(command, field.default)
        help = str(setting.help).format(loaders=", ".join(BUILT_IN), models=", ".join(MODEL_IMPORTS))
        how: dict[str, Any] = {"action": "store_false" if default else "store_true"}
        if bool in types and default is None:
            how = {"action": argparse.BooleanOptionalAction}
        elif bool not in types:
            how = {"metavar": setting.metavar, "type": int if int in types else str}
            if default is not None:
                help += f" ({' '.join(map(str, default)) if list in types else default})"
        if list in types:
            how |= {"nargs": "+", "action": "extend"}
        if command == "audit" and "speed" in setting.tags:
            help = argparse.SUPPRESS
        if setting.group not in groups:
            groups[setting.group] = parser.add_argument_group(setting.group)
        groups[setting.group].add_argument(settings.flag(name), dest=name, default=None, help=help, **how)


def parse(arguments: Sequence[str] | None) -> dict[str, Any]:
    about = "Find the data loader and settings that keep your GPUs fed, and check that it delivers the right samples."
    parser = _Parser(prog="feedbench", description=about)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, help: str, settings: type[Settings] = Settings) -> argparse.ArgumentParser:
        usage = {Job: "%(prog)s [JOB.yaml] [options]", WatchJob: "%(prog)s [options] -- COMMAND ..."}.get(settings)
        added = commands.add_parser(name, help=help, description=f"{help[0].upper()}{help[1:]}.", usage=usage)
        if settings is Job:
            added.add_argument("job", nargs="?", metavar="JOB.yaml", help="a job file; flags override it")
        if name != "prepare":
            added.add_argument("--json", action="store_true", help="one JSON document on stdout, all else on stderr")
        _add_flags(added, settings, name)
        return added

    watch = command("watch", "run your own training command, and say what it waits for and what it is fed", WatchJob)
    watch.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as: torchrun train.py ...")
    command("doctor", "check in about a minute that this machine or cluster is fit to measure on", DoctorJob)
    command("prepare", "write your data as shards in each loader's format", PrepareJob)
    command("run", "time and audit a grid of loaders and settings", Job)
    command("audit", "check in seconds that loaders deliver the right samples", Job)
    report = command("report", "show the latest run's results again")
    report.add_argument("dir", nargs="?", metavar="DIR", help=f"an output folder, or one run's ({DEFAULT_OUTPUT_DIR})")
    report.add_argument("--html", metavar="FILE", help="write a page that opens offline")
    report.add_argument("--csv", metavar="FILE", help="write a row for each cell")
    command("tune", "search for the cheapest settings that keep the device fed", Job)
    compare = command("compare", "exit 1 if a new run is slower than an old one, or has new findings")
    compare.add_argument("old", metavar="OLD_DIR")
    compare.add_argument("new", metavar="NEW_DIR")
    compare.add_argument(
        "--max-loss", metavar="PERCENT", type=percent, default=argparse.SUPPRESS, help="the loss that is let pass (5)"
    )
    return vars(parser.parse_args(arguments))
