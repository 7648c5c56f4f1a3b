"""The versions of what a measurement depends on."""

import platform
from contextlib import suppress
from importlib import metadata

from feedbench.actors.loaders import LOADER_LIBRARIES

LIBRARIES = (
    *("feedbench", "torch", "torchvision", "transformers", "tokenizers", "tiktoken", *LOADER_LIBRARIES),
    *("pyarrow", "numpy", "pillow", "simplejpeg", "fsspec", "s3fs"),
)


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "system": f"{platform.system()} {platform.release()}"}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found
