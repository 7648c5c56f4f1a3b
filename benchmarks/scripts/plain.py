"""A plain loop over photos, tokens or a stream of tokens, which prints the seconds that its epochs took."""

import sys
import time

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

SAMPLES, BATCH = 400_000, int(sys.argv[3])


class Rows(Dataset):
    def __len__(self):
        return SAMPLES

    def __getitems__(self, indices):
        return torch.tensor(indices)[:, None] + torch.arange(128)


class Stream(IterableDataset):
    def __iter__(self):
        for start in range(0, SAMPLES, BATCH):
            yield torch.arange(start, start + BATCH)[:, None] + torch.arange(128)


def photos(folder):
    from torchvision import datasets, transforms

    steps = transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()
    recipe = transforms.Compose([*steps, transforms.Normalize((0.5,) * 3, (0.25,) * 3)])
    return DataLoader(
        datasets.ImageFolder(folder, recipe), 32, shuffle=True, num_workers=1, multiprocessing_context="fork"
    )


def main(kind, step_seconds):
    if kind == "rows":
        loader = DataLoader(Rows(), BATCH, shuffle=True, collate_fn=lambda batch: batch)
    else:
        loader = DataLoader(Stream(), None) if kind == "stream" else photos(kind)
    began, batches = time.perf_counter(), 0
    for _ in range(2):
        for _ in loader:
            batches += 1
            until = time.perf_counter() + step_seconds
            while time.perf_counter() < until:  # as a loop that launches kernels keeps its core busy
                pass
    print(time.perf_counter() - began)


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
