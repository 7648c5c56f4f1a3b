"""The usual way to train on a folder of photos."""

import sys

from torch.utils.data import DataLoader
from torchvision import datasets, transforms

steps = transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()
recipe = transforms.Compose([*steps, transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])
dataset = datasets.ImageFolder(sys.argv[1], recipe)
for _ in DataLoader(dataset, 16, shuffle=True, num_workers=1):
    pass
