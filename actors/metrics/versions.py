"""The versions of what a measurement depends on."""

import platform
from contextlib import suppress
from importlib import metadata

LIBRARIES = (
    *("feedbench", "ray", "torch", "torchvision", "torchdata", "transformers", "tokenizers", "webdataset"),
    *("mosaicml-streaming", "datasets", "litdata", "pyarrow", "numpy", "pillow", "simplejpeg", "fsspec", "s3fs"),
    "tiktoken",
)


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "system": f"{platform.system()} {platform.release()}"}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found
