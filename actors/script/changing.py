"""A script's loader with a trial's settings, and what can be changed in it."""

import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import cloudpickle
import numpy as np
import torch
from PIL import Image
from torch.utils.data import Subset, default_collate

from feedbench.actors.contracts.context import LoaderContext
from feedbench.actors.contracts.observed import LoaderSettings
from feedbench.actors.contracts.script import ScriptLoader
from feedbench.actors.modalities.recipe import TOLERANCE_LEVELS, Recipe, read_bytes
from feedbench.actors.probe import generators
from feedbench.actors.probe.batches import largest_array
from feedbench.actors.probe.setup import is_stock_batch_sampler, samplers_in, settings_of
from feedbench.actors.script.taking import Taken

_COMPARED_SAMPLES = 32


def _dataset_of(taken: Taken) -> Any:
    dataset = taken.dataloader.dataset
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset


def _holders_of_batch_size(dataloader: Any) -> list[Any]:
    """Nothing where the script's own code makes the batches."""
    samplers = samplers_in(dataloader.batch_sampler)
    sizing = [each for each in samplers if type(each).__name__ != "BatchSamplerShard"]  # accelerate's only deals out
    if (
        not sizing
        or not is_stock_batch_sampler(sizing[0])
        or any(getattr(each, "split_batches", 0) for each in samplers)
    ):
        return []
    inner = getattr(dataloader.dataset, "__dict__", {}).get("dataset")
    streams = [dataloader.dataset, inner] if settings_of(dataloader)["is_stream"] else []
    return [
        each for each in (dataloader, *samplers, *streams) if getattr(each, "batch_size", None) == sizing[0].batch_size
    ]


def _reads_files(dataset: Any) -> bool:
    loader = getattr(dataset, "loader", None)
    return getattr(loader, "__module__", "") == "torchvision.datasets.folder"


def _use_recipe(dataset: Any) -> Recipe:
    dataset.transform = recipe = Recipe(dataset.transform)
    if _reads_files(dataset):
        dataset.loader = read_bytes
    return recipe


class Finished:
    """The loader with the line that its loop gains, so that this is on the clock too."""

    def __init__(self, loader: Any, recipe: Recipe, device: torch.device) -> None:
        self._loader, self._recipe, self._device = loader, recipe, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            images = largest_array(batch)
            finished = self._recipe.finish(images.to(self._device, non_blocking=True))
            if isinstance(batch, Mapping):
                yield {name: finished if value is images else value for name, value in batch.items()}
            else:
                yield finished if batch is images else [finished if value is images else value for value in batch]


def with_settings(taken: Taken, ctx: LoaderContext) -> Any:
    """A DataLoader refuses some of these once it is made, but reads them only as each pass begins."""
    dataloader, options, has_workers = taken.dataloader, ctx.options, bool(ctx.num_workers)
    if not options:  # it is being asked about
        return taken.loader
    for holder in _holders_of_batch_size(dataloader):
        vars(holder)["batch_size"] = ctx.batch_size
    vars(dataloader).update(
        num_workers=ctx.num_workers,
        prefetch_factor=options["prefetch_factor"] if has_workers else None,
        persistent_workers=options["persistent_workers"] and has_workers,
        pin_memory=options["pin_memory"] and ctx.device.type == "cuda",
        timeout=dataloader.timeout * has_workers,
    )
    if type(dataloader.dataset).__module__.startswith("litdata."):  # which deals its chunks out by these
        dataloader.dataset.set_num_workers(ctx.num_workers)
        dataloader.dataset.set_batch_size(ctx.batch_size)
    if options["transform"] == "recipe":
        return Finished(taken.loader, _use_recipe(_dataset_of(taken)), ctx.device)
    return taken.loader


def _levels_apart(dataset: Any) -> float:
    """The most that a Recipe's pixels differ by, under the same seeds. It leaves the Recipe in place."""
    found = generators.generators()

    def images() -> Iterator[torch.Tensor]:
        for index in np.unique(np.linspace(0, len(dataset) - 1, _COMPARED_SAMPLES).astype(int)).tolist():
            generators.seed(found, index)
            yield largest_array(dataset[index])

    own, recipe, most = list(images()), _use_recipe(dataset), 0.0
    black, white = recipe.finish(torch.tensor([0, 255], dtype=torch.uint8).expand(3, 1, 2)).float().split(1, dim=-1)
    for theirs, ours in zip(own, images(), strict=True):
        if theirs.shape != ours.shape or ours.dtype is not torch.uint8:
            raise ValueError("the data set does more to its images than its transform does")
        most = max(most, float((255 * (recipe.finish(ours).float() - theirs.float()) / (white - black)).abs().max()))
    return round(most, 1)


def _on_prepared(transform: Callable[[Any], Any], sample: dict[str, Any]) -> Any:
    return transform(Image.open(io.BytesIO(sample["image"])).convert("RGB")), sample.get("label", 0)


def describe(taken: Taken, first_batch_size: int) -> ScriptLoader:
    settings = LoaderSettings(**settings_of(taken.dataloader) | {"uses_fork_server": taken.uses_fork_server})
    dataset = _dataset_of(taken)
    transform, pickled, levels, refusal = getattr(dataset, "transform", None), None, None, None
    reads_files = _reads_files(dataset)
    with suppress(Exception):  # it takes no image, or cannot be sent
        function = partial(_on_prepared, transform)  # type: ignore[arg-type]
        Image.new("RGB", (256, 256)).save(file := io.BytesIO(), "PNG")
        function({"image": file.getvalue()})
        pickled = cloudpickle.dumps(function)
    if pickled and settings.transform and not settings.is_stream:
        try:
            if taken.dataloader.collate_fn is not default_collate:
                raise ValueError("its collate function may need the converted images")
            if (apart := _levels_apart(dataset)) > TOLERANCE_LEVELS:
                raise ValueError(f"its pixels differ by {apart:g} levels of 255")
            levels = apart
        except Exception as error:
            refusal = str(error)
    return ScriptLoader(
        settings=settings,
        batch_size=settings.batch_size or first_batch_size,
        can_change_batch_size=bool(_holders_of_batch_size(taken.dataloader)),
        made_at=taken.made_at,
        by_trainer=taken.by_trainer,
        recipe_levels=levels,
        recipe_refusal=refusal,
        reads_files=reads_files,
        transform=pickled,
    )
