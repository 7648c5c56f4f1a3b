"""`--dry-run`: the grid, and what it needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from feedbench.actors.contracts.job import Command, Job
from feedbench.actors.contracts.secrets import redact
from feedbench.analysis.text import count, printable
from feedbench.orchestrator.plan.plan import Plan
from feedbench.orchestrator.sweep import own_data
from feedbench.orchestrator.sweep.run import planned


@contextmanager
def _planned(job: Job, command: Command) -> Iterator[Plan]:
    """A dry run builds no loader, so it goes by whether there is prepared data."""
    asking = own_data.plan_to_ask(job)
    reads_prepared = own_data.reads_prepared(job) if job.script else not asking or own_data.has_prepared(job)
    with planned(job, command, None if reads_prepared else 0) as plan:
        if job.script:
            plan.note("A real run first starts the script, and takes the defaults and what to try from its loader.")
        elif asking:
            plan.note("A real run first builds each loader, to see whether it reads prepared data or brings its own.")
        yield plan


def dry_run(job: Job, command: Command) -> tuple[list[RenderableType], dict[str, Any]]:
    with _planned(job, command) as plan:
        capacity = plan.capacity
        cells = [
            cell.model_dump()
            | {
                "nodes": 1 if plan.is_audit else capacity.nodes_for(cell.ranks),
                "cpus": cell.ranks * max(cell.num_workers, 1),
                "gpus": cell.ranks if capacity.gpus and not plan.is_audit else 0,
            }
            for cell in plan.cells
        ]
    keys = ("name", "nodes", "cpus", "gpus")
    grid = Table("cell", "nodes", "CPUs", "GPUs", box=box.SIMPLE_HEAD, show_edge=False)
    for cell in cells:
        grid.add_row(*(Text(printable(str(cell[key]))) for key in keys))

    job, pace = plan.job, plan.pace
    trials = len(cells) * (job.repeats or 1)
    size = f"{count(len(cells), 'cell')}, repeated as far as they need, in trials"
    if command == "tune":
        size = f"A search of {len(cells):,} settings, with trials"
    elif job.repeats:
        size = f"{count(len(cells), 'cell')} x {count(job.repeats, 'repeat')} = {count(trials, 'trial')}"
    length = count(job.epochs, "epoch") if job.epochs else f"{pace.window_seconds:g} s or more"
    length += f" of at most {job.max_batches:,} batches" if job.max_batches else ""
    lines = [
        f"\n{size} of {length}, step {plan.step}.",
        *([] if plan.is_audit else [pace.in_words]),
        f"Available: {'up to ' if capacity.autoscales else ''}{count(capacity.most_nodes, 'node')} with "
        f"{count(capacity.cpus, 'CPU')} and {count(capacity.gpus, 'GPU')} each.",
    ]
    for name, data in plan.data.items():
        if data:
            shape = f"{count(data.manifest.samples, 'sample')} in {count(len(data.manifest.shard_samples), 'shard')}"
            lines.append(
                f"{name}: {shape} at {data.folder}{' (the built-in sample)' if data.manifest.built_in_sample else ''}."
            )
        elif plan.datasets:
            lines.append(f"{name}: the built-in sample, which would be prepared in {plan.datasets.folder}.")
    lines += [f"note: {note}" for note in plan.notes]
    document = {"cells": cells, "trials": trials, "job": plan.settings(), "notes": plan.notes}
    if not plan.is_audit:
        document["estimate"] = {name: value for name, value in vars(pace).items() if name != "in_words"}
    return [grid, Text(printable(redact("\n".join(lines))), no_wrap=True)], document
