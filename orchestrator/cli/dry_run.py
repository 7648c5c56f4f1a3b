"""`--dry-run`: the grid, and what it needs."""

from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from feedbench.actors.contracts.job import Command, Job
from feedbench.actors.contracts.secrets import redact
from feedbench.analysis.text import count, printable
from feedbench.orchestrator.sweep.run import planned


def dry_run(job: Job, command: Command) -> tuple[list[RenderableType], dict[str, Any]]:
    with planned(job, command) as plan:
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
    keys = ("name", "loader", "dataset", "batch_size", "num_workers", "ranks", "nodes", "cpus", "gpus")
    grid = Table(
        "cell", "loader", "data", "batch", "workers", *keys[5:7], "CPUs", "GPUs", box=box.SIMPLE_HEAD, show_edge=False
    )
    for cell in cells:
        grid.add_row(*(Text(printable(str(cell[key]))) for key in keys))

    trials = len(cells) * plan.job.repeats
    size = f"{count(len(cells), 'cell')} x {count(plan.job.repeats, 'repeat')} = {count(trials, 'trial')}"
    lines = [
        f"\n{f'A search of {len(cells):,} settings, with trials' if command == 'tune' else size} of "
        f"{count(plan.job.epochs, 'epoch')}"
        f"{f' of at most {job.max_batches:,} batches' if job.max_batches else ''}, step {plan.step}.",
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
    return [grid, Text(printable(redact("\n".join(lines))), no_wrap=True)], document
