"""Which other layouts of the data `tune` tries, and how large a sample of each."""

import math
import shlex
from dataclasses import dataclass
from typing import Any

from feedbench.actors.contracts.in_place import InPlace
from feedbench.actors.contracts.layout import RESIZED_JPEG_QUALITY, Layout, default_shards
from feedbench.actors.contracts.manifest import Prepared
from feedbench.actors.contracts.trial import Cell
from feedbench.orchestrator.config.prepare_job import PrepareJob

LEAST_SAMPLES = 256
_LEAST_SAMPLE, _BATCHES_FOR_A_READER = 1024, 12
_MOST_RAW_BYTES = 2e6  # of one picture. Larger ones take longer to move than a JPEG takes to decode
_SHORT_SIDES = (512, 256)  # a crop of 224 is seldom enlarged from the first, and the second is the usual least
_WORTH_SHRINKING = 1.25


@dataclass(frozen=True)
class LayoutSample:
    data: Prepared
    of: str  # the data set that it was made from
    command: str  # which prepares the whole
    folder: str  # where that will lie


def sample_size(cells: list[Cell]) -> int:
    """So that an epoch's start is a small part of it."""
    in_a_round = max(cell.batch_size * cell.ranks * max(cell.num_workers, 1) for cell in cells)
    return max(_LEAST_SAMPLE, _BATCHES_FOR_A_READER * in_a_round)


def shards_of_a_sample(cells: list[Cell], samples: int, whole: int, sample_bytes: float) -> int:
    """Each as large as the whole's would be, as long as every reader has one."""
    in_a_shard = whole / default_shards(int(whole * sample_bytes))
    readers = max(cell.ranks * max(cell.num_workers, 1) for cell in cells)
    return min(readers * math.ceil(samples / in_a_shard / readers), samples)


def promising(short_side: float, pixels: float, may_lose: bool) -> dict[str, Layout]:
    """For pictures of about this size, by the endings of their names. The raw ones, which set loaders apart, first."""
    found = {"raw": Layout(encoding="raw")} if 3 * pixels <= _MOST_RAW_BYTES else {}
    sides = [side for side in _SHORT_SIDES if may_lose and short_side > _WORTH_SHRINKING * side]
    found |= {f"{side}-raw": Layout(resize=side, encoding="raw") for side in sides[-1:]}
    return found | {str(side): Layout(resize=side, encoding=f"jpeg:{RESIZED_JPEG_QUALITY}") for side in sides}


def source_settings(data: Prepared) -> dict[str, Any]:
    """Those of prepare that give this data's samples from its input."""
    settings = {"modality": data.manifest.modality, "input": data.manifest.inputs or None}
    if not isinstance(data, InPlace):
        return settings | {
            k: v for k, v in data.manifest.settings.items() if k not in ("shards", "shard_size", "limit")
        }
    names = {f"{field}_field": name for field, name in data.fields.items() if field != "tokens"}
    return settings | names | {"tokenizer": data.tokenizer_folder}


def prepare_command(settings: dict[str, Any]) -> str:
    words = ["feedbench", "prepare"]
    for name, field in PrepareJob.model_fields.items():
        if (value := settings.get(name)) is None or value == field.default:
            continue
        if isinstance(value, bool):
            words.append(f"--{'' if value else 'no-'}{name}")
        else:
            words += PrepareJob.flag(name), *map(str, value if isinstance(value, list) else [value])
    return shlex.join(words)
