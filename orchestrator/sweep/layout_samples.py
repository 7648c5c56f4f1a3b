"""Samples of other layouts, for `tune`. They lie beside the data, on its storage, until the run ends."""

import posixpath
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from statistics import median
from typing import Any

import pyarrow as pa

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.manifest import Prepared, all_prepared
from feedbench.actors.contracts.names import SHARDED_FORMATS
from feedbench.actors.loaders import BUILT_IN
from feedbench.actors.modalities import decode
from feedbench.analysis.text import count
from feedbench.orchestrator.config.paths import lasting
from feedbench.orchestrator.config.prepare_job import PrepareJob
from feedbench.orchestrator.console import quietly, say
from feedbench.orchestrator.plan import layouts
from feedbench.orchestrator.plan.layouts import LayoutSample
from feedbench.orchestrator.plan.plan import Plan
from feedbench.orchestrator.prepare.driver import prepare

_SHARE_OF_THE_BUDGET = 0.3  # after which no further sample is begun
_TEXT_BYTES = 32 << 20  # of packed tokens a loader delivers a million rows a second
_MOST_SAMPLE_BYTES = 4 << 30  # in each format
_PICTURES_LOOKED_AT = 64
_OF_A_TOKENIZER = ("tokenizer", "special_tokens", "chat_template", "config.json")


def worth_other_layouts(plan: Plan) -> list[str]:
    """The data sets that are stored as their source was, and whose samples the shared transform reads."""
    job = plan.job
    if plan.command != "tune" or not job.layouts or job.transform or job.collate:
        return []
    return [
        name
        for name, data in plan.data.items()
        if data
        and data.manifest.samples >= layouts.LEAST_SAMPLES
        and not (data.manifest.built_in_sample or data.manifest.layout.flags or data.manifest.kind.is_packed)
        and ("image" in data.manifest.kind.fields or not (plan.transform or job.padding or plan.has_users_model))
        and any(cell.dataset == name and cell.is_built_in for cell in plan.cells)
    ]


class LayoutSamples:
    def __init__(self, plan: Plan, stack: ExitStack, began: float) -> None:
        self._plan, self._end = plan, began + _SHARE_OF_THE_BUDGET * plan.job.time_budget
        self._home = plan.datasets.folder if plan.datasets else lasting(plan.job.data_dir)
        self._folder = f"{self._home}/.tune-{uuid.uuid4().hex}"
        self._taken = {*plan.data, *all_prepared(self._home)}
        self.notes: list[str] = []
        stack.callback(self._remove)

    def _remove(self) -> None:
        with suppress(OSError, UsageError):
            storage.remove(self._folder)

    def of(self, name: str) -> Iterator[tuple[str, LayoutSample]]:
        plan, base = self._plan, self._plan.data[name]
        assert base
        cells = [cell for cell in plan.cells if cell.dataset == name and cell.is_built_in]
        formats = list(dict.fromkeys(BUILT_IN[cell.loader].format for cell in cells))
        try:
            source = self._source(name, base, layouts.sample_size(cells))
            for ending, changes, sample_bytes in self._changes(base, source):
                own = self._free_name(f"{name[:45]}-{ending}")
                if time.monotonic() > self._end and not plan.job.repeats:
                    self.notes.append(f"The layout {own} is not tried, for want of time. See --time-budget.")
                    continue
                say(f"Preparing {count(source.manifest.samples, 'sample')} of {name} as {own}, to try that layout.")
                whole = base.manifest.full_samples or base.manifest.samples
                shards = layouts.shards_of_a_sample(cells, source.manifest.samples, whole, sample_bytes)
                data = self._prepare(
                    own, source, source.path("arrow"), formats=formats, shuffle=False, shards=shards, **changes
                )
                yield own, self._described(own, data, name, source, changes)
        except (UsageError, OSError) as error:
            self.notes.append(f"Not all layouts of {name} are tried, since a sample could not be prepared: {error}")

    def _free_name(self, name: str) -> str:
        """The command that is printed must replace none of the user's data sets."""
        return name if name not in self._taken else self._free_name(f"{name}.2")

    def _prepare(self, name: str, like: Prepared, input: Any, **settings: Any) -> Prepared:
        usual = {"name": name, "input": input, "output_dir": self._folder, "modality": like.manifest.modality}
        with storage.scratch_folder() as tokenizer, quietly():
            if like.manifest.tokenizer:  # prepare takes one from a local folder only
                folder = posixpath.dirname(like.tokenizer_file)
                for file in (each for each in storage.children(folder) if each.startswith(_OF_A_TOKENIZER)):
                    (tokenizer / file).write_bytes(storage.read(f"{folder}/{file}"))
                usual["tokenizer"] = str(tokenizer)
            return prepare(PrepareJob.build(usual | {"node_timeout": self._plan.job.node_timeout} | settings))

    def _source(self, name: str, base: Prepared, samples: int) -> Prepared:
        """A random part of the data, from which all its layouts are made."""
        format = next((each for each in ("arrow", *SHARDED_FORMATS) if each in base.manifest.formats), None)
        if not format:
            raise UsageError(f"it has none of the formats {', '.join(SHARDED_FORMATS)}.")
        if "image" not in base.manifest.kind.fields:
            samples = max(samples, _TEXT_BYTES * base.manifest.samples // base.bytes_of(format))
        settings = layouts.source_settings(base) if base.is_in_place else {"input": base.path(format)}
        settings |= {"formats": "arrow", "limit": samples, "shuffle": True}
        return self._prepare(f"{name[:45]}-source", base, **settings)

    def _changes(self, base: Prepared, source: Prepared) -> Iterator[tuple[str, dict[str, Any], float]]:
        """Each layout's settings and about the bytes of a sample, unless the job has that layout already."""
        stored = source.bytes_of("arrow") / source.manifest.samples
        others = [
            data.manifest for data in self._plan.data.values() if data and data.manifest.source == base.manifest.source
        ]
        if "image" not in base.manifest.kind.fields:
            if all(each.seq_len != self._plan.job.seq_len for each in others):
                yield "tokens", {"modality": "tokens", "seq_len": self._plan.job.seq_len}, stored / 2
            return
        sizes = [decode.size_of(data) for data in _first_pictures(source)]
        short_side, pixels = median(map(min, sizes)), sum(high * wide for high, wide in sizes) / len(sizes)
        for ending, layout in layouts.promising(short_side, pixels, may_lose=not self._plan.transform).items():
            if all(each.layout != layout for each in others):
                scale = min((layout.resize or short_side) / short_side, 1)
                each = (3 * pixels if layout.encoding == "raw" else stored) * scale**2
                yield ending, layout.model_dump() | {"limit": int(_MOST_SAMPLE_BYTES / each)}, each

    def _described(
        self, own: str, data: Prepared, name: str, source: Prepared, changes: dict[str, Any]
    ) -> LayoutSample:
        base, job = self._plan.data[name], self._plan.job
        assert base
        whole = base.manifest.full_samples or base.manifest.samples
        if data.manifest.kind.is_packed:
            whole = whole * data.manifest.samples // source.manifest.samples
        facts: dict[str, Any] = {
            "source": base.manifest.source or base.manifest.fingerprint,
            "tokenizer": base.manifest.tokenizer,
        }
        facts["shuffled"] = base.manifest.shuffled
        facts["full_samples"] = whole if whole > data.manifest.samples else None
        settings = layouts.source_settings(base) | changes | {"name": own, "output_dir": job.data_dir}
        settings["limit"] = whole if base.manifest.is_part_of_unknown else None  # for which the figures are given
        data = data.model_copy(update={"manifest": data.manifest.model_copy(update=facts)})
        return LayoutSample(data, name, layouts.prepare_command(settings), f"{self._home}/{own}")


def _first_pictures(source: Prepared) -> list[bytes]:
    found: list[bytes] = []
    for shard in source.shards("arrow"):
        found += pa.ipc.open_file(storage.read(shard)).get_batch(0)["image"].to_pylist()
        if len(found) >= _PICTURES_LOOKED_AT:
            break
    return found
