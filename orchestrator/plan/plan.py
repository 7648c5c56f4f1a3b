"""From a job to its trials. All that can be refused is refused here."""

import hashlib
import math
import os
import random
import shlex
from typing import Any

from feedbench.actors import modalities
from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.imitation import Imitation
from feedbench.actors.contracts.in_place import InPlace
from feedbench.actors.contracts.job import Command, Job, Step, TrialSettings, label_of
from feedbench.actors.contracts.manifest import Prepared
from feedbench.actors.contracts.modality import MODALITIES
from feedbench.actors.contracts.names import FORMATS, OUR_LOADER, OWN_DATA, SHARDED_FORMATS, TINY_MODEL, Format
from feedbench.actors.contracts.reference import Reference
from feedbench.actors.contracts.script import ScriptLoader, is_script
from feedbench.actors.contracts.secrets import without_secret_arguments, without_secrets
from feedbench.actors.contracts.settings import suggest
from feedbench.actors.contracts.trial import Cell, TrialSpec
from feedbench.actors.loaders import BUILT_IN, DEFAULT_LOADERS
from feedbench.analysis.text import count
from feedbench.orchestrator.cluster.capacity import Capacity
from feedbench.orchestrator.plan import datasets, in_place, references, script
from feedbench.orchestrator.plan.grid import Grid
from feedbench.orchestrator.plan.layouts import LayoutSample
from feedbench.orchestrator.plan.pace import pace

_COPIED_BYTES, _COPIED_BYTES_FOR_A_READER = 256 << 20, 64 << 20
_COPIED_SHARDS = 500
_LAYOUT_EPOCH_SECONDS = 3  # a sample is large enough for the fastest loader, and so far too large for the slowest


class Plan:
    """Where the built-in sample is yet to be prepared, the plan is made again once it is."""

    def __init__(
        self,
        job: Job,
        command: Command,
        capacity: Capacity,
        own_samples: int | None = None,
        script_loader: ScriptLoader | None = None,
        shards: InPlace | None = None,
        layouts: dict[str, LayoutSample] | None = None,
    ) -> None:
        """`own_samples` says that the loaders were seen to bring their own data, and of about what size, or 0."""
        job = job.for_command(command)
        job = script.with_its_settings(job, command, script_loader) if script_loader else job
        self.script, self.script_loader = script.words_of(job.script) if job.script else [], script_loader
        self.own_samples = job.samples or own_samples
        self.job, self.command, self.capacity = job, command, capacity
        self.in_place = shards
        self.sharding: in_place.Sharding | None = None
        self.notes: list[str] = []
        self.is_audit = command == "audit"
        self.loaders = self._loaders()
        self.transform = job.transform and references.resolve(job.transform, "--transform")
        self.collate = job.collate and references.resolve(job.collate, "--collate")
        if script_loader:
            self._take_from_the_script(script_loader)
        self.datasets = datasets.find(job) if self.own_samples is None and not shards else None
        self.data: dict[str, Prepared | None] = dict.fromkeys([*(job.dataset or ())] or [OWN_DATA])
        if self.datasets:
            self.data = dict(self.datasets.chosen)
        if shards:
            self.data = {shards.manifest.modality: shards}
        self.layouts = layouts or {}
        self.data |= {name: sample.data for name, sample in self.layouts.items()}
        self.modalities = {
            name: data.manifest.kind if data else MODALITIES[name]
            for name, data in self.data.items()
            if data or name in MODALITIES
        }
        self.step = self._step()
        self._user_model = self._check_model()
        self._samples = {
            name: data.manifest.samples if data else self.own_samples or 0 for name, data in self.data.items()
        }
        grid = Grid(
            job, command, capacity, list(self.loaders), self.data, self._samples, self.note, script_loader, self.layouts
        )
        self.cells, self._options = grid.cells, grid.options
        if not self.cells:
            raise UsageError(f"no loader can read the prepared data. {' '.join(self.notes)}")
        self._tell_of_the_data()
        self._for_ranks = {name: data and data.for_ranks() for name, data in self.data.items()}
        nodes = 1 if self.is_audit else min(capacity.nodes_for(cell.ranks) for cell in self.cells)
        self.at_once = 1 if self.is_audit else max(capacity.most_nodes // nodes, 1)
        self.pace = pace(
            job,
            [cell for cell in self.cells if cell.dataset not in self.layouts],
            self._samples,
            self.at_once,
            command == "tune",
        )
        for cell in self.cells:
            if cell.dataset not in self.layouts and (copied := self._shards_to_copy(cell)):
                self.note(
                    f"{cell.loader} copies all the data before its first batch, so it is timed on the first "
                    f"{count(copied, 'shard')} of {cell.dataset}, and its copy and its epoch are projected from those."
                )

    def again(self, layouts: dict[str, LayoutSample] | None = None) -> "Plan":
        """Once data has been prepared for it."""
        return Plan(self.job, self.command, self.capacity, self.own_samples, self.script_loader, self.in_place, layouts)

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)

    def _tell_of_the_data(self) -> None:
        if self.in_place:
            self.sharding = in_place.sharding_of(
                self.in_place, [cell for cell in self.cells if cell.dataset not in self.layouts]
            )
            self.notes[:0] = in_place.notes_on(self.in_place, self.job, self.sharding)
        for setting in dict.fromkeys(filter(None, (cell.storage for cell in self.cells))):
            self.note(
                f"The data came from {Imitation.of(setting)} for each request, served on the node's own loopback. A "
                "real store varies more, and a node's network has a limit."
            )
        is_default_search = self.command == "tune" and not (self.job.loader or self.job.all or self.script)
        for name, data in self.data.items():
            if name in self.layouts:
                continue
            if is_default_search and data and not data.is_in_place and "arrow" in data.manifest.formats:
                self.note(
                    f"{OUR_LOADER}, feedbench's own loader, is not tried. From a store and on tokens it is often the "
                    "fastest: add it with --loader."
                )
            if data and data.manifest.chat_rendering and not data.is_in_place:
                how = "with the tokenizer's chat template" if data.manifest.chat_rendering == "template" else "plainly"
                self.note(f"The conversations in {name} were rendered {how}.")
            if (
                data
                and not self.is_audit
                and (small := datasets.of_small_shards(data, [cell for cell in self.cells if cell.dataset == name]))
            ):
                self.note(small)

    def _take_from_the_script(self, loader: ScriptLoader) -> None:
        reference, settings = script.reference_to(self.script), loader.settings
        self.note(
            f"The script's loader is over {settings.dataset}, made at {loader.made_at}, with batch "
            f"{loader.batch_size} and {count(settings.num_workers, 'worker')}. The script's set-up code runs again in "
            "each trial, on each rank."
        )
        if loader.recipe_refusal and self.command == "tune":
            self.note(f"feedbench.transforms.Recipe is not tried: {loader.recipe_refusal}.")
        if any(label in BUILT_IN for label in self.loaders) and not self.transform and not self.is_audit:
            names = self.job.dataset or ["images"]
            if loader.transform and self._are_images(names):
                self.job = self.job.model_copy(update={"dataset": names})
                self.transform = reference.model_copy(update={"pickled": loader.transform})
                whose = "their own" if self.in_place else "the prepared"
                self.note(f"The built-in loaders do the script's transform, on {whose} images.")
            else:
                self.note(
                    "The script's data set has no transform of images to give the built-in loaders: see --transform."
                )

    def _are_images(self, names: list[str]) -> bool:
        if self.in_place or set(names) <= set(MODALITIES):
            return [self.in_place.manifest.modality] == ["images"] if self.in_place else names == ["images"]
        found = datasets.find(self.job).chosen.values()
        return all(not data or data.manifest.modality == "images" for data in found)

    def _loaders(self) -> dict[str, Reference]:
        job = self.job
        if job.samples and not (job.loader or job.script):
            raise UsageError("--samples is for a loader that brings its own data. Name it with --loader file.py:fn.")
        every = [name for name in BUILT_IN if job.all or name not in (OUR_LOADER, "spdl")]
        loaders = {each.label: each for each in map(script.reference_to, filter(None, [self.script]))}
        usual = every if job.all else [] if self.script else every if self.command == "tune" else DEFAULT_LOADERS
        if self.in_place:
            usual = in_place.loaders_for(self.in_place)
        for loader in job.loader or usual:
            label = label_of(loader)
            if label in loaders:
                raise UsageError(f"two loaders are both called {label}. Give the functions different names.")
            if label in BUILT_IN and (missing := BUILT_IN[label].how_to_install()):
                if job.loader:
                    raise UsageError(missing)
                if job.all or label in DEFAULT_LOADERS:
                    self.note(f"{label} is left out: {missing}")
            elif label in BUILT_IN:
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
        has_the_scripts_transform = self.transform and not job.transform
        if (OWN_DATA in self.data or has_the_scripts_transform) and job.step.has_model and not job.model:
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
        if model not in modalities.MODEL_IMPORTS:
            if isinstance(model, str) and ":" not in model and not model.endswith(".py"):
                raise UsageError(
                    f"unknown model {model!r}. {suggest(model, list(modalities.MODEL_IMPORTS))} Your own is file.py:fn."
                )
            return references.resolve(model, "--model")
        for name, kind in self.modalities.items():
            if model not in (TINY_MODEL, kind.model):
                raise UsageError(
                    f"the model {model} does not take {name} data. Use {kind.model}, or leave --model out."
                )
        return None

    @property
    def has_users_model(self) -> bool:
        return bool(self._user_model and self.step.has_model)

    def model(self, dataset: str, on_gpu: bool) -> Reference | None:
        if not self.step.has_model:
            return None
        name = self.job.model or (self.modalities[dataset].model if on_gpu else TINY_MODEL)
        return self._user_model or modalities.model_reference(name)

    def formats(self, dataset: str) -> list[Format]:
        """Those that the loaders read. A user's loader may ask for any that is written by default."""
        loaders = {cell.loader for cell in self.cells if cell.dataset == dataset}
        read = {name for k in loaders for name in ([BUILT_IN[k].format] if k in BUILT_IN else SHARDED_FORMATS)}
        return [name for name in FORMATS if name in read]

    def _shards_to_copy(self, cell: Cell) -> int | None:
        """Where a loader's copy of all of them would outlast many windows."""
        built_in, data = BUILT_IN.get(cell.loader), self._for_ranks[cell.dataset]
        if not (self.pace.window_seconds and built_in and built_in.copies_first and data):
            return None
        size, shards = data.bytes_of(built_in.format), len(data.manifest.shard_samples)
        if shards > 2 * _COPIED_SHARDS and size and size < _COPIED_BYTES * shards // _COPIED_SHARDS:
            return _COPIED_SHARDS
        enough = max(_COPIED_BYTES, _COPIED_BYTES_FOR_A_READER * cell.ranks * cell.num_workers)
        return some if size > 2 * enough and (some := math.ceil(shards * enough / size)) < shards else None

    def needs_ray(self) -> bool:
        return any(
            BUILT_IN[k].needs_ray if k in BUILT_IN else references.imports_ray(v) for k, v in self.loaders.items()
        )

    def preload(self, on_gpu: bool) -> list[str]:
        """What the fork servers import once, for all trials."""
        built_in = [BUILT_IN[label] for label in dict.fromkeys(cell.loader for cell in self.cells if cell.is_built_in)]
        modules = [module for each in built_in for module in (each.module, *each.imports_late)]
        if any(cell.storage for cell in self.cells):
            modules.append("feedbench.actors.imitation.store")
        if any(cell.loader == OUR_LOADER and self.spec(cell, 0, on_gpu).is_remote for cell in self.cells):
            modules.append("feedbench.actors.loaders.arrow_loader.remote")
        modules += ["torchdata.stateful_dataloader"] if self.script else []
        for reference in self._users_code():
            modules += references.libraries_of(reference)
        if not self.is_audit:
            modules += [kind.import_name for kind in self.modalities.values()]
            modules += ["pyarrow.parquet"] if self.datasets or self.in_place else []
            for data in filter(None, self.data.values()):  # a store's client would start a thread, which a fork loses
                tokenises = "text" in data.manifest.kind.fields and not self.transform
                if tokenises and not storage.is_remote(data.tokenizer_file):
                    modules.append(f"{MODALITIES['text'].import_name}:load:{data.tokenizer_file}")
        for model in filter(None, (self.model(dataset, on_gpu) for dataset in self.data)):
            modules += modalities.model_preload(model.label, self.step.kind == "train")
        return modules

    def _users_code(self) -> list[Reference]:
        own = [reference for label, reference in self.loaders.items() if label not in BUILT_IN]
        return [*own, *filter(None, (self.job.transform and self.transform, self.collate, self._user_model))]

    def files_of_users(self) -> list[str]:
        return [reference.source for reference in self._users_code() if os.path.isabs(reference.source)]

    def spec(self, cell: Cell, repeat: int, on_gpu: bool) -> TrialSpec:
        job, data, built_in = self.job, self._for_ranks[cell.dataset], BUILT_IN.get(cell.loader)
        whole_samples = None
        if data and built_in and (shards := self._shards_to_copy(cell)):
            whole_samples, data = data.manifest.samples, data.first_shards(built_in.format, shards)
        first_timed = not repeat and not self.is_audit
        settings = {name: getattr(job, name) for name in TrialSettings.model_fields} | {
            "step": self.step,
            "id_key": "id" if built_in else job.id_key,
            "cache": None if self.is_audit else job.cache,
            "profile": job.profile and first_timed,
            "diagnose": job.diagnose and first_timed,
            "check_resume": job.check_resume and not repeat,
            # Another part of the data in each round, which no cache of a disk or a store has from the last.
            "seed": (job.seed + repeat) % (1 << 31) if self.pace.window_seconds and data else job.seed,
        }
        return TrialSpec(
            **settings,
            cell=cell,
            options=self._options[cell.name],
            repeat=repeat,
            window_seconds=self.pace.window_seconds,
            max_seconds=_LAYOUT_EPOCH_SECONDS if job.epochs and cell.dataset in self.layouts else None,
            whole_samples=whole_samples,
            nodes=1 if self.is_audit else self.capacity.nodes_for(cell.ranks),
            loader=self.loaders[cell.loader],
            script=self.script if is_script(cell.loader) else [],
            data=data,
            samples=data.manifest.samples if data else self._samples[cell.dataset],
            samples_are_known=bool(data or job.samples),
            depth="thorough" if self.is_audit else "timed",
            model=self.model(cell.dataset, on_gpu),
            needs_real_batch=bool(self.transform or self.collate or self._user_model or not data),
            transform=self.transform,
            collate=self.collate,
            padding=cell.options.get("padding") if job.padding else None,
            formats=[data.format_of(*built_in.formats)] if data and built_in else list(self.formats(cell.dataset)),
            decode=not (self.is_audit and built_in),
            count_downloads=bool(data and data.folder.startswith("s3://") and built_in and built_in.uses_botocore),
            data_bytes=data.bytes_of(data.format_of(*built_in.formats)) if data and built_in else None,
            use_gpu=on_gpu,
            folder=os.getcwd(),
            python_path=references.python_path()
            + [os.path.dirname(os.path.realpath(each)) for each in self.script[:1]],
        )

    def quick_audit(self, cell: Cell, seconds: float, on_gpu: bool) -> TrialSpec:
        """A whole epoch with no step, and with no decoding where the loader is ours to tell."""
        data = self._for_ranks[cell.dataset]
        changes = dict.fromkeys(("window_seconds", "whole_samples", "model", "cache")) | {
            "probe": "audit",
            "step": Step(kind="none"),
            "max_seconds": seconds,
            "profile": False,
            "diagnose": False,
            "data": data,
            "samples": self._samples[cell.dataset],
            "depth": "whole",
        }
        undecoded = {"decode": False, "transform": None, "collate": None} if cell.is_built_in else {}
        return self.spec(cell, 0, on_gpu).model_copy(update=changes | undecoded)

    def on_shared_transform(self, cell: Cell, repeat: int, on_gpu: bool) -> TrialSpec | None:
        """None where the user's model would not take its batches."""
        if not self.transform or self.collate or self.has_users_model:
            return None
        changes = {"probe": "shared", "transform": None, "needs_real_batch": False, "profile": False, "diagnose": False}
        return self.spec(cell, repeat, on_gpu).model_copy(update=changes)

    def order(self) -> list[tuple[Cell, int]]:
        """Each repeat is a round of all cells in shuffled order, so that drift falls on all alike."""
        rng = random.Random(self.job.seed)
        rounds = [
            rng.sample(self.cells, len(self.cells)) if not self.is_audit else self.cells
            for _ in range(self.job.repeats or 1)
        ]
        return [(cell, repeat) for repeat, cells in enumerate(rounds) for cell in cells]

    def settings(self) -> dict[str, Any]:
        """The job with its defaults settled, as a job file would hold it."""
        job = self.job.model_dump(exclude=set(Job.tagged("unsaved")), exclude_none=True)
        job |= {"loader": list(dict.fromkeys(cell.loader for cell in self.cells)), "step": str(self.step)}
        if self.script:
            job["script"] = shlex.join(without_secret_arguments(self.script))
            job["loader"] = [label for label in job["loader"] if not is_script(label)] or None
        job |= {"ranks": sorted({cell.ranks for cell in self.cells})}
        if len(workers := {cell.num_workers for cell in self.cells}) == 1:
            job["num_workers"] = list(workers)
        if not self.job.given("seq_len") and self.in_place:  # to give it is to have tokens cut
            del job["seq_len"]
        if self.datasets:
            job |= {"dataset": list(self.datasets.chosen), "data_dir": self.datasets.folder}
        return without_secrets({name: value for name, value in job.items() if value is not None})

    def digest(self) -> str:
        """Of what the job's trials do, beyond its settings: the cells, the user's code and the data."""
        data = [prepared.manifest.fingerprint for prepared in self.data.values() if prepared]
        return hashlib.sha256(
            repr((self.cells, list(map(references.digest, self._users_code())), data)).encode()
        ).hexdigest()
