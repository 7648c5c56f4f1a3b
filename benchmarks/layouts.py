"""What `tune` recommends, against torchvision's ImageFolder recipe: python -m benchmarks.layouts [imagenet large]"""

import runpy
import shlex
import shutil
from statistics import median

import feedbench
from benchmarks.common import main, photos, row, shell, timed


def _image_folder(folder):
    from torch.utils.data import DataLoader
    from torchvision import datasets, transforms

    steps = transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()
    usual = transforms.Compose([*steps, transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])
    return DataLoader(datasets.ImageFolder(folder, usual), 64, shuffle=True, num_workers=2, persistent_workers=True)


def _follow_tune(source):
    """The printed command is run, and the printed script's loader takes turns with the recipe, epoch by epoch."""
    shutil.rmtree("tuned", ignore_errors=True)
    samples = feedbench.prepare(modality="images", input=source, output_dir="tuned").manifest.samples
    results = feedbench.tune(data_dir="tuned", step="none", time_budget="5m")
    for entry in results.as_json()["layouts"]:
        figures = ("samples_per_sec", "bytes_per_sample", "psnr_db", "prepare_seconds", "payback_epochs")
        row(entry["dataset"], entry["loader"], *(f"{entry[name] or 0:,.1f}" for name in figures))
    advice = results.advice[-1]
    row(advice.text, f"prepared in {shell(*shlex.split(advice.prepare_command)):.1f} s")
    script = next(cell["script"] for cell in results.cells if cell["name"] == advice.cell)
    loaders = runpy.run_path(script)["make_loader"](), _image_folder(source)
    seconds = [[timed(sum, (1 for _ in loader)) for loader in loaders] for _ in range(4)][1:]
    ours, theirs = (samples / median(each) for each in zip(*seconds, strict=True))
    row(advice.dataset, f"{ours:,.0f}/s", f"ImageFolder {theirs:,.0f}/s", f"{ours / theirs:.1f}x")
    shutil.rmtree("tuned")


def imagenet():
    """6,000 photos of 500 x 375 and 100 KB"""
    _follow_tune(photos(6000))


def large():
    """3,000 photos of 2,000 x 1,500 and 330 KB"""
    _follow_tune(photos(3000, 1500, 2000, 330))


if __name__ == "__main__":
    main([imagenet, large])
