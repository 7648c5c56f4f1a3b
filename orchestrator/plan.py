"""From a job to its grid of trials. All that can be refused is refused here."""

import hashlib
import math
import os
import random
import re
from collections.abc import Iterator
from itertools import product
from typing import Any, Literal

from actors import workloads
from actors.contracts import storage
from actors.contracts.errors import UsageError
from actors.contracts.manifest import Prepared
from actors.contracts.names import FORMATS, Format
from actors.contracts.reference import Reference
from actors.contracts.trial import OWN_DATA, TINY_MODEL, Cell, Step, TrialSpec
from actors.loaders import BUILT_IN, DEFAULT_LOADERS
from analysis.text import count
from orchestrator import datasets, options, references
from orchestrator.capacity import Capacity
from orchestrator.job import Job, label_of, without_secrets
from orchestrator.settings import suggest

Command = Literal["run", "audit", "tune"]
DEFAULT_WORKERS = 4


class Plan:
    """Where the built-in sample is yet to be prepared, the plan is made again once it is."""

    def __init__(self, job: Job, command: Command, capacity: Capacity) -> None:
        self.job, self.command, self.capacity = job, command, capacity
        self.notes: list[str] = []
        self.is_audit = command == "audit"
        self.epochs = 2 if self.is_audit and not job.given("epochs") else job.epochs
        self.repeats = 1 if self.is_audit and not job.given("repeats") else job.repeats
        self.loaders = self._loaders()
        self.transform = job.transform and references.resolve(job.transform, "--transform")
        self.datasets = None if job.samples else datasets.find(job)
        self.data: dict[str, Prepared | None] = dict.fromkeys([*(job.dataset or ())] or [OWN_DATA])
        if self.datasets:
            self.data = {name: data for name, data in self.datasets.chosen.items()}  # noqa: C416 - widens the key
        self.step = self._step()
        self._user_model = self._check_model()
        self._options: dict[str, dict[str, Any]] = {}  # by cell, with the secrets that the cells themselves hide
        self.cells = list(self._cells())

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)

    def _loaders(self) -> dict[str, Reference]:
        job = self.job
        if job.samples and not job.loader:
            raise UsageError("--samples is for a loader that brings its own data. Name it with --loader file.py:fn.")
        every = [name for name, loader in BUILT_IN.items() if job.all or not loader.ours]
        loaders = {}
        for loader in job.loader or (every if job.all or self.command == "tune" else DEFAULT_LOADERS):
            label = label_of(loader)
            if label in loaders:
                raise UsageError(f"two loaders are both called {label}. Give the functions different names.")
            if label in BUILT_IN:
                if job.samples:
                    raise UsageError(
                        f"--samples is for a loader that brings its own data, and {label} reads prepared data."
                    )
                loaders[label] = Reference(label=label, source=BUILT_IN[label].module, name="make")
            elif ":" in label or label.endswith(".py"):
                loaders[label] = references.resolve(loader, "--loader")
            else:
                raise UsageError(f"unknown loader {label!r}. {suggest(label, list(BUILT_IN))} Your own is file.py:fn.")
        return loaders

    def _step(self) -> Step:
        job = self.job
        if self.is_audit:
            return Step(kind="none")
        if OWN_DATA in self.data and job.step.has_model and not job.model:
            if job.given("step"):
                raise UsageError(
                    f"--step {job.step} needs a model for your own batches. Give --model file.py:fn, "
                    "or stand in for the GPU with --step sleep:MS."
                )
            self.note("With your own data and no --model there is no step, so this is the loader's ceiling.")
            return Step(kind="none")
        return job.step

    def _check_model(self) -> Reference | None:
        model = self.job.model
        if not model:
            return None
        if model not in workloads.MODEL_IMPORTS:
            if isinstance(model, str) and ":" not in model and not model.endswith(".py"):
                raise UsageError(
                    f"unknown model {model!r}. {suggest(model, list(workloads.MODEL_IMPORTS))} Your own is file.py:fn."
                )
            return references.resolve(model, "--model")
        for name, full in workloads.FULL_MODELS.items():
            if name in self.data and model not in (TINY_MODEL, full):
                raise UsageError(f"the model {model} does not take {name} data. Use {full}, or leave --model out.")
        return None

    def model(self, dataset: str, on_gpu: bool) -> Reference | None:
        if not self.step.has_model:
            return None
        full: dict[Any, str] = workloads.FULL_MODELS
        name = self.job.model or (full[dataset] if on_gpu else TINY_MODEL)
        return self._user_model or Reference(label=name, source="actors.workloads.models", name=name.capitalize())

    def _shapes(self) -> Iterator[tuple[int, int]]:
        """Ranks and workers."""
        capacity, job = self.capacity, self.job
        for ranks in job.ranks or [capacity.gpus or 1]:
            if self.is_audit:
                for workers in job.num_workers or [DEFAULT_WORKERS]:
                    capacity.check_audit(ranks, workers)
                    yield ranks, workers
                continue
            here = ranks // capacity.nodes_for(ranks)
            share = max(capacity.cpus // here, 1) if capacity.cpus else DEFAULT_WORKERS
            default = [min(DEFAULT_WORKERS, share)]
            if self.command == "tune":
                default = [0, *(1 << power for power in range(min(share, 32).bit_length()))]
            elif share < DEFAULT_WORKERS and not job.num_workers:
                self.note(
                    f"A node has {count(capacity.cpus, 'CPU')}, so each rank gets {count(share, 'worker')}, not 4."
                )
            for workers in job.num_workers or default:
                capacity.check(ranks, workers)
                if 0 < capacity.cpus < here * max(workers, 1):
                    self.note(
                        f"{count(here, 'rank')} with {count(workers, 'worker')} each share "
                        f"{count(capacity.cpus, 'CPU')}, "
                        "so a larger node would be faster."
                    )
                yield ranks, workers

    def _cells(self) -> Iterator[Cell]:
        job, shapes = self.job, list(self._shapes())
        axes = options.axes_by_loader(job.options, list(self.loaders))
        if self.command == "tune":
            axes = {k: (BUILT_IN[k].search if k in BUILT_IN else {}) | given for k, given in axes.items()}
        variants = {loader: options.combinations(loader, axes[loader]) for loader in self.loaders}
        size = (
            sum(map(len, variants.values())) * math.prod(map(len, (self.data, job.batch_size, shapes))) * self.repeats
        )
        if size > options.MAX_TRIALS:
            raise UsageError(f"the grid has {size:,} trials, past the limit of {options.MAX_TRIALS:,}. Split the job.")
        slugs = _slugs(list(self.loaders))
        for (dataset, data), loader in product(self.data.items(), self.loaders):
            if data and not self._can_read(loader, data):
                continue
            for batch_size, (ranks, workers), chosen in product(job.batch_size, shapes, variants[loader]):
                if (
                    self.command == "tune"
                    and not workers
                    and _idle_without_workers(loader, chosen, variants[loader][0])
                ):
                    continue
                self._check_fit(loader, data, batch_size, ranks, workers)
                shown = without_secrets(chosen)
                swept = "".join(f"-{key}={shown[key]}" for key, values in axes[loader].items() if len(values) > 1)
                if not re.fullmatch(r"[\w=.+-]{0,100}", swept, re.ASCII):
                    swept = f"-options{variants[loader].index(chosen)}"
                name = f"{slugs[loader]}-{dataset}-bs{batch_size}-w{workers}{swept}" + f"-ranks{ranks}" * (ranks > 1)
                if name in self._options:  # such as 1 and "1"
                    name = name.replace(swept, f"-options{variants[loader].index(chosen)}")
                self._options[name] = chosen
                shape = {"batch_size": batch_size, "num_workers": workers, "ranks": ranks}
                yield Cell(name=name, loader=loader, dataset=dataset, options=shown, **shape)
        if not self._options:
            raise UsageError(f"no loader can read the prepared data. {' '.join(self.notes)}")

    def _can_read(self, loader: str, data: Prepared) -> bool:
        """A loader that the user named must be able to. Others are left out, and a note says why."""
        built_in = BUILT_IN.get(loader)
        try:
            if built_in and built_in.local_only and storage.is_remote(data.folder):
                raise UsageError(
                    f"the {loader} loader maps local files, and {data.folder} is remote. Copy it to a disk."
                )
            if built_in and not data.manifest.built_in_sample:  # the sample gains a format when that is needed
                data.path(built_in.format)
        except UsageError as error:
            if self.job.loader:
                raise
            self.note(f"{loader} is left out: {error}")
            return False
        return True

    def _check_fit(self, loader: str, data: Prepared | None, batch_size: int, ranks: int, workers: int) -> None:
        if not data:
            return
        samples, shards = data.manifest.samples, len(data.manifest.shard_samples)
        least = ranks * (batch_size if self.job.drop_last else 1)
        if samples < least:
            raise UsageError(
                f"{data.folder} has {count(samples, 'sample')}, too few to give each of {count(ranks, 'rank')} a "
                "batch. "
                f"Lower --ranks{' or --batch-size' * self.job.drop_last}, or prepare {least:,} or more."
            )
        readers = ranks * max(workers, 1)
        if loader in BUILT_IN and BUILT_IN[loader].splits_by_shard and shards < readers:
            self.note(
                f"{data.manifest.modality} has {count(shards, 'shard')} for {readers} readers ({count(ranks, 'rank')} "
                "x "
                f"{count(workers, 'worker')}). Loaders that split by shard then leave workers idle or read a shard "
                "several "
                f"times. Prepare again with --shards {readers}, or a multiple of that."
            )
        if -(-samples // (ranks * batch_size)) < workers:
            self.note(
                f"{data.manifest.modality} has too few batches of {batch_size} to keep {readers} workers busy. "
                f"That takes {readers * batch_size:,} samples."
            )

    def formats(self) -> list[Format]:
        """Those that the loaders read. A user's loader may ask for any."""
        if any(loader not in BUILT_IN for loader in self.loaders):
            return list(FORMATS)
        return [name for name in FORMATS if name in {BUILT_IN[loader].format for loader in self.loaders}]

    def needs_ray(self) -> bool:
        return any(
            BUILT_IN[k].needs_ray if k in BUILT_IN else references.imports_ray(v) for k, v in self.loaders.items()
        )

    def preload(self, on_gpu: bool) -> list[str]:
        """What the fork servers import once, for all trials."""
        modules = [BUILT_IN[loader].module for loader in self.loaders if loader in BUILT_IN]
        for reference in self._users_code():
            modules += references.libraries_of(reference)
        if not self.is_audit:
            modules += [module for name, module in workloads.MODULES.items() if name in self.data]
            modules += ["pyarrow.parquet"] * (not self.job.samples)
            for name, data in self.data.items():  # a store's client would start a thread, which a fork loses
                if data and "text" in name and not self.transform and not storage.is_remote(data.folder):
                    modules.append(f"{workloads.MODULES['text']}:load:{data.tokenizer_file}")
        for model in filter(None, (self.model(dataset, on_gpu) for dataset in self.data)):
            modules += ["actors.workloads.models", *workloads.MODEL_IMPORTS.get(model.label, ())]
        return modules + ["torch._dynamo"] * (self.step.kind == "train")  # which the optimiser imports

    def _users_code(self) -> list[Reference]:
        own = [reference for label, reference in self.loaders.items() if label not in BUILT_IN]
        return [*own, *filter(None, (self.transform, self._user_model))]

    def files_of_users(self) -> list[str]:
        return [reference.source for reference in self._users_code() if os.path.isabs(reference.source)]

    def spec(self, cell: Cell, repeat: int, on_gpu: bool) -> TrialSpec:
        job, data, built_in = self.job, self.data[cell.dataset], BUILT_IN.get(cell.loader)
        return TrialSpec(
            cell=cell,
            options=self._options[cell.name],
            repeat=repeat,
            nodes=1 if self.is_audit else self.capacity.nodes_for(cell.ranks),
            loader=self.loaders[cell.loader],
            data=data,
            samples=data.manifest.samples if data else job.samples,
            step=self.step,
            model=self.model(cell.dataset, on_gpu),
            needs_real_batch=bool(self.transform or self._user_model or not data),
            transform=self.transform,
            decode=not (self.is_audit and built_in),
            epochs=self.epochs,
            max_batches=job.max_batches,
            shuffle=job.shuffle,
            drop_last=job.drop_last,
            seed=job.seed,
            id_key="id" if built_in else job.id_key,
            seq_len=job.seq_len,
            cache=None if self.is_audit else job.cache,
            count_downloads=bool(data and data.folder.startswith("s3://") and built_in and built_in.uses_botocore),
            profile=job.profile and not repeat and not self.is_audit,
            check_resume=job.check_resume and not repeat,
            diagnose=job.diagnose and not repeat and not self.is_audit,
            stall_timeout=job.stall_timeout,
            use_gpu=on_gpu,
            folder=os.getcwd(),
            python_path=references.python_path(),
        )

    def order(self) -> list[tuple[Cell, int]]:
        """Each repeat is a round of all cells in shuffled order, so that drift falls on all alike."""
        rng = random.Random(self.job.seed)
        rounds = [
            rng.sample(self.cells, len(self.cells)) if not self.is_audit else self.cells for _ in range(self.repeats)
        ]
        return [(cell, repeat) for repeat, cells in enumerate(rounds) for cell in cells]

    def settings(self) -> dict[str, Any]:
        """The job with its defaults settled, as a job file would hold it."""
        job = self.job.model_dump(exclude={"all", "smoke_test", "resume", "dry_run"}, exclude_none=True)
        job |= {"loader": list(dict.fromkeys(cell.loader for cell in self.cells)), "step": str(self.step)}
        job |= {"epochs": self.epochs, "repeats": self.repeats, "ranks": sorted({cell.ranks for cell in self.cells})}
        if len(workers := {cell.num_workers for cell in self.cells}) == 1:
            job["num_workers"] = list(workers)
        if self.datasets:
            job |= {"dataset": list(self.data), "data_dir": self.datasets.folder}
        return without_secrets(job)

    def digest(self) -> str:
        """Of what the job's trials do, beyond its settings: the cells, the user's code and the data."""
        data = [prepared.manifest.fingerprint for prepared in self.data.values() if prepared]
        return hashlib.sha256(
            repr((self.cells, list(map(references.digest, self._users_code())), data)).encode()
        ).hexdigest()


def _idle_without_workers(loader: str, chosen: dict[str, Any], first: dict[str, Any]) -> bool:
    """Whether a setting differs from another only in what has no effect at 0 workers."""
    return loader in BUILT_IN and any(chosen.get(k) != first.get(k) for k in ("prefetch_factor", "persistent_workers"))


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
