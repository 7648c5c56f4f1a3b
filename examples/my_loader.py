"""An ordinary DataLoader on its own data, and a model for it.

feedbench audit --loader examples/my_loader.py:make --ranks 2
feedbench run --loader examples/my_loader.py:make --model examples/my_loader.py:Model
"""

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Points(Dataset):
    def __len__(self):
        return 4096

    def __getitem__(self, index):
        x = torch.randn(32)
        return {"id": index, "x": x, "y": x.sum()}


def make(ctx):
    dataset = Points()
    sampler = DistributedSampler(dataset, ctx.world_size, ctx.rank, shuffle=ctx.shuffle, seed=ctx.seed)
    return DataLoader(dataset, batch_size=ctx.batch_size, sampler=sampler, num_workers=ctx.num_workers)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(32, 1)

    def forward(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch["x"])[:, 0], batch["y"])
