"""Each built-in loader, with every batch checked: each id must come with its own payload, in the one shared form."""

import importlib
from dataclasses import replace

import datasets  # noqa: F401 - named here so that each is imported once for all trials
import litdata  # noqa: F401
import ray.data  # noqa: F401
import streaming  # noqa: F401
import torch

from feedbench.actors.contracts.declaration import declaration_of, declare
from feedbench.actors.loaders import BUILT_IN
from feedbench.actors.measure.loop import set_epoch


class _Checked:
    def __init__(self, ctx, loader):
        self.ctx, self.loader = ctx, loader
        self.modality = ctx.data.manifest.modality

    def set_epoch(self, epoch):
        set_epoch(self.loader, epoch)

    def __iter__(self):
        for batch in self.loader:
            assert all(isinstance(values, torch.Tensor) and values.is_cpu for values in batch.values())
            for row, number in enumerate(batch["id"].tolist()):
                self.check({name: values[row] for name, values in batch.items()}, number)
            yield batch

    def check(self, sample, number):
        if "image" in self.modality:
            assert (sample["image"].shape, sample["image"].dtype) == ((3, 224, 224), torch.uint8)
            assert sample["image"].permute(1, 2, 0).is_contiguous()
            assert sample["image"][:, 100, 100].tolist() == [number, 255 - number, 7]
        if self.modality == "images":
            assert sample["label"] == number // 100
        elif self.modality == "tokens":
            assert sample["input_ids"].tolist() == [number] * 16
        else:
            text = f"document {number} " + "ba ke " * (number % 9) * (self.modality == "text")
            pipeline = self.ctx.pipeline if self.modality == "text" else self.ctx.pipeline._captions
            expected = pipeline.encode(text if self.modality == "text" else text.strip())
            assert sample["input_ids"][sample["attention_mask"]].tolist() == expected


def make(ctx):
    built_in = BUILT_IN[ctx.options["name"]]
    loader = importlib.import_module(built_in.module).make(replace(ctx, options=built_in.options().model_dump()))
    declared = declaration_of(loader)
    return declare(_Checked(ctx, loader), declared.shuffles, declared.max_missing, declared.max_duplicates)
