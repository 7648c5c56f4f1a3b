"""The usual way to train on a folder of photos, with a sleep for the step."""

import argparse
import time

from torch.utils.data import DataLoader
from torchvision import datasets, transforms

parser = argparse.ArgumentParser()
parser.add_argument("--data")
parser.add_argument("--step-ms", type=float, default=5)
args = parser.parse_args()

steps = transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()
usual = transforms.Compose([*steps, transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])
photos = datasets.ImageFolder(args.data, usual)
loader = DataLoader(photos, 32, shuffle=True, num_workers=1, multiprocessing_context="fork")
for _ in range(2):
    began = time.perf_counter()
    for images, _ in loader:
        time.sleep(args.step_ms / 1000)
        shape = images.shape
    print(f"{len(photos) / (time.perf_counter() - began):.0f} img/s, in batches of {tuple(shape)} {images.dtype}")
