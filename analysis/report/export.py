"""Results as flat rows: a DataFrame, a CSV file, and the per-epoch JSON files."""

import json
import re
from collections.abc import Iterator
from typing import Any

from feedbench.analysis.stats.cells import CellResult
from feedbench.analysis.stats.resources import Resources

_NESTED = ("epochs", "findings", "diagnosis", "interval", "skipped_because", "repeats")
_SMALL_EPOCHS = 3  # that get a file, of the many in a window
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def _flat(cell: dict[str, Any]) -> dict[str, Any]:
    low, high = cell["interval"] or (None, None)
    diagnosis = cell["diagnosis"] or {}
    return {key: value for key, value in cell.items() if key not in _NESTED} | {
        "options": json.dumps(cell["options"]),
        "marks": " ".join(cell["marks"]),
        "checks_skipped": " ".join(cell["checks_skipped"]),
        "findings": " ".join(finding["kind"] for finding in cell["findings"]),
        "repeats": len(cell["repeats"]),
        "interval_low": low,
        "interval_high": high,
        **{key: diagnosis.get(key) for key in ("bound_by", "speedup_without_stall", "cores_per_gpu")},
    }


def frame(cells: list[dict[str, Any]]) -> Any:
    import pandas as pd

    return pd.DataFrame([_flat(cell) for cell in cells])


def as_csv(cells: list[dict[str, Any]]) -> str:
    """A spreadsheet would run a cell that begins as a formula does, so such text gets an apostrophe."""
    table = frame(cells).map(lambda value: f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value)
    return table.to_csv(index=False, lineterminator="\r\n")


def file_stem(result: CellResult) -> tuple[str, str]:
    """The loader and data set as file names spell them, and what follows the workers in a cell's name."""
    cell = result.cell
    loader, _, rest = cell.name.rpartition(f"-{cell.dataset}-bs{cell.batch_size}-w{cell.num_workers}")
    return f"{loader}_{cell.dataset}_bs{cell.batch_size}", rest


def epoch_files(result: CellResult) -> tuple[str, Iterator[dict[str, Any]]]:
    """The name that a cell's files have before `_epoch<E>.json`, and each epoch's content."""
    cell, trial = result.cell, result.typical
    stem, rest = file_stem(result)
    rows = (
        {
            "loader": cell.loader,
            "dataset": cell.dataset,
            "batch_size": cell.batch_size,
            "num_workers": cell.num_workers,
            "ranks": cell.ranks,
            "options": cell.options,
            **({"imitated_storage": cell.storage} if cell.storage else {}),
            "epoch": number,
            "step": trial.step,
            "model": trial.model,
            "total_samples": epoch["delivered"],
            "batches": sum(epoch["batches"]),
            **{
                key: epoch[key]
                for key in ("samples_per_sec", "unique_samples_per_sec", "elapsed_sec", "data_stall_pct")
            },
            **{key: epoch[key] for key in vars(Resources())},
            "verdict": result.verdict,
            "hostname": trial.hostname,
            "gpu_name": trial.gpu_name,
            "timestamp": trial.timestamp,
        }
        for number, epoch in enumerate(
            [] if result.error else trial.epochs[: _SMALL_EPOCHS if trial.windowed else None]
        )
    )
    options = rest.removesuffix(f"-ranks{cell.ranks}").removeprefix("-")
    parts = stem, f"w{cell.num_workers}", options, (f"ranks{cell.ranks}" if cell.ranks > 1 else "")
    return "_".join(filter(None, parts)), rows
