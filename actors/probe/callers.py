"""Whose code a frame is, and what the code that asks for a batch is doing."""

import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from types import FrameType
from typing import Literal

import torch

Role = Literal["training", "validation"]

OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = re.compile(r"/(?:site|dist)-packages/([^/]+)")
_WORDS = re.compile(r"[A-Z]?[a-z]+")
_OF_TRAINING = frozenset(("train", "training", "fit"))
_OF_VALIDATION = {"val", "valid", "validate", "validation", "eval", "evaluate", "evaluation", "test", "testing"}
_OF_VALIDATION |= {"predict", "prediction", "infer", "inference"}


@cache
def package_of(file: str) -> str | None:
    """The installed package that a file is part of, or None if the file is the user's own."""
    if installed := _INSTALLED.search(file):
        return installed[1]
    if file.startswith(OUR_FOLDER):
        return "feedbench"
    is_generated = file.startswith("<") and not (file in ("<string>", "<stdin>") and sys.argv[:1] in (["-c"], ["-"]))
    return "python" if is_generated or file.startswith(_STANDARD_LIBRARY) else None


def stack() -> Iterator[FrameType]:
    """From the caller outwards, less our own."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not frame.f_code.co_filename.startswith(OUR_FOLDER):
            yield frame
        frame = frame.f_back


def place_of(file: str, line: int | None) -> str:
    return f"{os.path.basename(file)}:{line}"


def own_place() -> str:
    """The innermost line of the user's that led here."""
    frame = next((each for each in stack() if not package_of(each.f_code.co_filename)), None)
    return place_of(frame.f_code.co_filename, frame.f_lineno) if frame else ""


def role() -> Role:
    """Validation has gradients off, or says what it is in the nearest line or function that says either."""
    if not torch.is_grad_enabled():
        return "validation"
    for frame in stack():
        code = frame.f_code
        line = "" if package_of(code.co_filename) else linecache.getline(code.co_filename, frame.f_lineno)
        for text in (re.sub(r"""#.*|(["']).*?\1""", "", line), code.co_name):
            words = {word.lower() for word in _WORDS.findall(text)}
            if bool(words & _OF_TRAINING) != bool(words & _OF_VALIDATION):
                return "training" if words & _OF_TRAINING else "validation"
    return "training"
