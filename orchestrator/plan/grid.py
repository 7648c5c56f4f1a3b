"""A job's cells: every combination of its axes that the data and the nodes allow."""

import hashlib
import math
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import product
from typing import Any

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.imitation import NOT_IMITATED
from feedbench.actors.contracts.in_place import InPlace
from feedbench.actors.contracts.job import Command, Job
from feedbench.actors.contracts.manifest import Prepared
from feedbench.actors.contracts.modality import MODALITIES
from feedbench.actors.contracts.names import ARROW_INDEX, OUR_LOADER, SHARDED_FORMATS
from feedbench.actors.contracts.script import ScriptLoader, is_script
from feedbench.actors.contracts.secrets import without_secrets
from feedbench.actors.contracts.trial import Cell
from feedbench.actors.loaders import BUILT_IN, TorchOptions
from feedbench.analysis.text import count
from feedbench.orchestrator.cluster.capacity import Capacity
from feedbench.orchestrator.plan import in_place, options, script

DEFAULT_WORKERS = 4


class Grid:
    def __init__(
        self,
        job: Job,
        command: Command,
        capacity: Capacity,
        loaders: list[str],
        data: dict[str, Prepared | None],
        samples: dict[str, int],  # by data set, or 0
        note: Callable[[str], None],
        script_loader: ScriptLoader | None = None,
        samples_of_tune: Collection[str] = (),
    ) -> None:
        self._script, self._samples_of_tune = script_loader, samples_of_tune
        self._job, self._command, self._capacity = job, command, capacity
        self._loaders, self._data, self._samples, self._note = loaders, data, samples, note
        self.options: dict[str, dict[str, Any]] = {}  # by cell, with the secrets that the cells themselves hide
        self.cells = list(self._cells())

    def _shapes(self) -> Iterator[tuple[int, int]]:
        """Ranks and workers."""
        capacity, job = self._capacity, self._job
        for ranks in job.ranks or [capacity.gpus or 1]:
            if self._command == "audit":
                for workers in job.num_workers or [DEFAULT_WORKERS]:
                    capacity.check_audit(ranks, workers)
                    yield ranks, workers
                continue
            here = ranks // capacity.nodes_for(ranks)
            share = max(capacity.cpus // here, 1) if capacity.cpus else DEFAULT_WORKERS
            default = [] if job.num_workers else self._default_workers(ranks, here, share)
            its_own = [self._script.settings.num_workers] if self._script and self._command == "tune" else []
            for workers in dict.fromkeys([*(job.num_workers or default), *its_own]):
                capacity.check(ranks, workers)
                if 0 < capacity.cpus < here * max(workers, 1):
                    self._note(
                        f"{count(here, 'rank')} with {count(workers, 'worker')} each share "
                        f"{count(capacity.cpus, 'CPU')}, so a larger node would be faster."
                    )
                yield ranks, workers

    def _default_workers(self, ranks: int, here: int, share: int) -> list[int]:
        """`share` is a rank's part of its node's cores."""
        cpus = self._capacity.cpus
        if self._command == "tune":
            return sorted({0, share, *(1 << power for power in range(share.bit_length()))})
        if self._job.by_epochs or not cpus:
            workers = min(share, DEFAULT_WORKERS)
        else:
            share = max(cpus // max(here, self._capacity.gpus), 1)  # a GPU that is left idle keeps its cores
            useful = min(filter(None, self._samples.values()), default=1 << 30) // (ranks * max(self._job.batch_size))
            workers = min(share, max(min(share - 1, useful), DEFAULT_WORKERS))  # the training loop needs a core too
        if cpus:
            self._note(
                f"A node has {count(cpus, 'CPU')} for {count(here, 'rank')}, and each rank gets "
                f"{count(workers, 'worker')}. See --num-workers."
            )
        return [workers]

    def _cells(self) -> Iterator[Cell]:
        job, shapes = self._job, list(self._shapes())
        axes = options.axes_by_loader(job.options, self._loaders)
        if self._command == "tune":
            axes = {k: (BUILT_IN[k].search if k in BUILT_IN else {}) | given for k, given in axes.items()}
        for loader in filter(is_script, self._loaders):
            has_a_gpu = bool(job.model and job.step.has_model and self._capacity.gpus)
            axes[loader] = (
                script.axes(self._script, axes[loader], self._command == "tune", has_a_gpu) if self._script else {}
            )
        variants: dict[str, list[dict[str, Any]]] = {
            loader: options.combinations(loader, axes[loader]) if axes[loader] or not is_script(loader) else [{}]
            for loader in self._loaders
        }
        size = (
            sum(map(len, variants.values()))
            * math.prod(map(len, (self._data, job.batch_size, shapes)))
            * max(len(job.imitate_storage or ()), 1)
            * (job.repeats or 1)
        )
        if size > options.MAX_TRIALS:
            raise UsageError(f"the grid has {size:,} trials, past the limit of {options.MAX_TRIALS:,}. Split the job.")
        slugs = _slugs(self._loaders)
        for dataset, loader, store in self._readers():
            paddings = self._paddings(loader, dataset)
            for batch_size, (ranks, workers), chosen, padding in product(
                job.batch_size, shapes, variants[loader], paddings
            ):
                if (
                    self._command == "tune"
                    and not workers
                    and _idle_without_workers(loader, chosen, variants[loader][0])
                ):
                    continue
                if not workers and self._script and is_script(loader) and self._command == "tune":
                    own = self._script.options.model_dump()
                    if any(chosen[name] != own[name] for name in TorchOptions.model_fields):
                        continue
                if dataset not in self._samples_of_tune:
                    self._check_fit(loader, dataset, batch_size, ranks, workers)
                shown = without_secrets(chosen)
                swept = "".join(f"-{key}={shown[key]}" for key, values in axes[loader].items() if len(values) > 1)
                if not re.fullmatch(r"[\w=.+-]{0,100}", swept, re.ASCII):
                    swept = f"-options{variants[loader].index(chosen)}"
                swept += f"-padding={padding}" if len(paddings) > 1 or padding == "longest" else ""
                swept += f"-storage={store.replace(':', 'ms')}" if store else ""
                on_ranks = f"-ranks{ranks}" if ranks > 1 else ""
                name = f"{slugs[loader]}-{dataset}-bs{batch_size}-w{workers}{swept}{on_ranks}"
                if name in self.options:  # such as 1 and "1"
                    name = name.replace(swept, f"-options{variants[loader].index(chosen)}")
                self.options[name] = chosen | (pads := {"padding": padding} if padding else {})
                shape = {"batch_size": batch_size, "num_workers": workers, "ranks": ranks}
                yield Cell(name=name, loader=loader, dataset=dataset, options=shown | pads, storage=store, **shape)

    def _paddings(self, loader: str, dataset: str) -> Sequence[str | None]:
        if not self._job.padding or is_script(loader):
            return [None]
        pads = {name: _is_padded(self._fields(name), each) for name, each in self._data.items()}
        if not any(pads.values()):
            raise UsageError(
                f"--padding is for text, and the batches of {', '.join(pads)} are not padded by feedbench."
            )
        return self._job.padding if pads[dataset] else [None]

    def _fields(self, dataset: str) -> tuple[str, ...]:
        if data := self._data[dataset]:
            return data.manifest.kind.fields
        return MODALITIES[dataset].fields if dataset in MODALITIES else ()

    def _readers(self) -> Iterator[tuple[str, str, str | None]]:
        """Each data set, loader and storage that go together. A loader that the user named must go with some."""
        for dataset, data in self._data.items():
            if self._imitates and not self._fields(dataset):
                raise UsageError("--imitate-storage serves prepared data or --input, and this loader brings its own.")
            if self._imitates and data and storage.is_remote(data.folder):
                raise UsageError(f"--imitate-storage serves a local folder, and {data.folder} is on a store already.")
        found, refusals = [], dict[tuple[str, str], None]()
        for dataset, store, loader in product(self._data, self._job.imitate_storage or [NOT_IMITATED], self._loaders):
            imitated = None if store == NOT_IMITATED or is_script(loader) else store
            try:
                if self._is_wanted(loader, dataset):
                    self._require_readable(loader, self._data[dataset], imitated)
                    found.append((dataset, loader, imitated))
            except UsageError as error:
                if dataset not in self._samples_of_tune:
                    refusals[loader, str(error)] = None
        for loader, cause in refusals:
            if self._job.loader and not any(loader == each[1] for each in found):
                raise UsageError(cause)
            self._note(f"{loader} is left out: {cause}")
        if self._imitates and any(map(is_script, self._loaders)):
            self._note("The script reads its own files, which no imitated store serves.")
        return iter(dict.fromkeys(found))

    @property
    def _imitates(self) -> bool:
        return bool(set(self._job.imitate_storage or ()) - {NOT_IMITATED})

    def _is_wanted(self, loader: str, dataset: str) -> bool:
        """Some formats are written only on request, and some are for one kind of data."""
        built_in, data = BUILT_IN.get(loader), self._data[dataset]
        if not built_in:
            return dataset not in self._samples_of_tune
        if not self._job.loader:
            return built_in.format in SHARDED_FORMATS or bool(data and built_in.format in data.manifest.formats)
        if built_in.field and not any(built_in.field in self._fields(name) for name in self._data):
            what = "image files" if built_in.field == "image" else "packed tokens"
            raise UsageError(f"the {loader} loader reads {what}, and {dataset} has none.")
        return not built_in.field or built_in.field in self._fields(dataset)

    def _require_readable(self, loader: str, data: Prepared | None, imitated: str | None) -> None:
        if not (built_in := BUILT_IN.get(loader)):
            return
        if isinstance(data, InPlace) and loader not in (fit := in_place.loaders_for(data)):
            raise UsageError(f"{loader} does not read such shards in place. Use {', '.join(fit)}, or prepare them.")
        is_local_only = built_in.local_only or (
            loader == "hf-map" and data and data.format_of("parquet", "arrow") == "arrow"
        )
        if imitated and is_local_only:
            raise UsageError(f"the {loader} loader reads local files, and so none from an imitated store.")
        if not data:
            return
        if is_local_only and storage.is_remote(data.folder):
            raise UsageError(f"the {loader} loader reads local files, and {data.folder} is remote. Copy it to a disk.")
        if not imitated and (mark := built_in.misread_in(data.folder)):
            raise UsageError(f"the library of {loader} misreads the {mark!r} in {data.folder}. Rename that folder.")
        if not data.manifest.built_in_sample or data.is_compressed:  # the sample gains a format when that is needed
            data.path(data.format_of(*built_in.formats))
        lacks_index = "arrow" in data.manifest.formats and f"arrow/{ARROW_INDEX}" not in data.manifest.files
        if loader == OUR_LOADER and lacks_index and (imitated or storage.is_remote(data.folder)):
            raise UsageError(
                f"on a store {loader} needs an index, which {data.folder} lacks. Run prepare again with --force."
            )

    def _check_fit(self, loader: str, dataset: str, batch_size: int, ranks: int, workers: int) -> None:
        if not (data := self._data[dataset]):
            return
        samples, shards = data.manifest.samples, len(data.manifest.shard_samples)
        least = ranks * (batch_size if self._job.drop_last else 1)
        if samples < least:
            to_lower = "--ranks or --batch-size" if self._job.drop_last else "--ranks"
            raise UsageError(
                f"{data.folder} has {count(samples, 'sample')}, too few to give each of {count(ranks, 'rank')} a "
                f"batch. Lower {to_lower}, or prepare {least:,} or more."
            )
        readers = ranks * max(workers, 1)
        if loader in BUILT_IN and BUILT_IN[loader].splits_by_shard and shards < readers and not data.is_in_place:
            self._note(
                f"{dataset} has {count(shards, 'shard')} for {readers} readers ({count(ranks, 'rank')} "
                f"x {count(workers, 'worker')}). Loaders that split by shard then leave workers idle or read a shard "
                f"several times. Prepare again with --shards {readers}, or a multiple of that."
            )
        if -(-samples // (ranks * batch_size)) < workers:
            self._note(
                f"{dataset} has too few batches of {batch_size} to keep {readers} workers busy. "
                f"That takes {readers * batch_size:,} samples."
            )


def _is_padded(fields: tuple[str, ...], data: Prepared | None) -> bool:
    return "text" in fields or bool("tokens" in fields and data and not data.manifest.seq_len)


def _idle_without_workers(loader: str, chosen: dict[str, Any], first: dict[str, Any]) -> bool:
    """Whether a setting differs from another only in what has no effect at 0 workers."""
    return loader in BUILT_IN and any(chosen.get(k) != first.get(k) for k in TorchOptions.model_fields)


def _slugs(labels: list[str]) -> dict[str, str]:
    """Each loader's part of a file name: `examples/mine.py:make` becomes `mine-make`."""
    slugs = {
        label: re.sub(r"[^\w-]+", "-", os.path.basename(label).replace(".py:", ":"), flags=re.ASCII).strip("-")[:60]
        for label in labels
    }
    taken = [slug.lower() for slug in slugs.values()]
    return {
        label: f"{slug}-{hashlib.sha256(ascii(label).encode()).hexdigest()[:6]}"
        if label not in BUILT_IN and (taken.count(slug.lower()) > 1 or slug in BUILT_IN or not slug)
        else slug
        for label, slug in slugs.items()
    }
