"""Checking the functions that a job names, without running any of them."""

import ast
import hashlib
import importlib.machinery
import importlib.util
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.job import label_of
from feedbench.actors.contracts.reference import Reference
from feedbench.actors.loaders import LOADER_LIBRARIES

_IMPORTS_RAY = re.compile(rb"^\s*(import|from)\s+ray\b", re.MULTILINE)


def resolve(function: str | Callable[..., Any], flag: str) -> Reference:
    label = label_of(function)
    if callable(function):
        import cloudpickle

        try:
            return Reference(label=label, pickled=cloudpickle.dumps(function))
        except Exception as error:
            raise UsageError(f"{flag} {label} cannot be sent to the ranks ({error}). Name it as file.py:fn.") from error
    source, _, name = label.rpartition(":")
    if not source or not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{flag} {label}: name the function too, as in {label.rstrip(':')}:make.")
    is_file = source.endswith(".py") or "/" in source
    reference = Reference(
        label=label, source=os.path.abspath(os.path.expanduser(source)) if is_file else source, name=name
    )
    file = file_of(reference)
    if not file:
        raise UsageError(f"{flag} {label}: there is no {'file' if is_file else 'module'} {source}.")
    if file.suffix == ".py":
        _require_name(file, name.partition(".")[0], f"{flag} {label}")
    elif is_file:
        raise UsageError(f"{flag} {label}: {source} is not a .py file.")
    return reference


def file_of(reference: Reference) -> Path | None:
    if reference.pickled:
        return None
    if os.path.isabs(reference.source):
        return Path(reference.source) if os.path.isfile(reference.source) else None
    top, *rest = reference.source.split(".")
    if not top.isidentifier() or top == "__main__":  # which is another program by now
        return None
    spec = importlib.machinery.PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top)
    for part in rest:  # by hand, since find_spec would import the packages on the way
        folders = list(spec.submodule_search_locations or ()) if spec else []
        spec = importlib.machinery.PathFinder.find_spec(part, folders)
    return Path(spec.origin) if spec and spec.origin else None


def _require_name(file: Path, name: str, prefix: str) -> None:
    try:
        tree = ast.parse(file.read_bytes(), file)
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{prefix}: {error}.") from error
    functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    bound = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            bound.add(node.id)
        elif isinstance(node, ast.alias | ast.FunctionDef | ast.ClassDef):
            bound.add(getattr(node, "asname", None) or node.name)
    if not bound & {name, "*", "__getattr__"}:
        raise UsageError(f"{prefix}: {file.name} has no {name!r}. It defines {', '.join(functions) or 'no function'}.")


def as_guest(reference: Reference) -> Reference:
    """For a user's own program. One name is one module, so the file's neighbours must not clash with the program's."""
    if not os.path.isabs(reference.source):
        return reference
    folder, files, seen = os.path.dirname(reference.source), [Path(reference.source)], set[str]()
    while files:
        for name in _imported_by(files.pop()) - seen:
            seen.add(name)
            neighbour = importlib.machinery.PathFinder.find_spec(name, [folder])
            if not neighbour or not neighbour.origin:
                continue
            other = importlib.util.find_spec(name)
            if other and other.origin and os.path.realpath(other.origin) != os.path.realpath(neighbour.origin):
                raise UsageError(
                    f"{reference.source} imports {neighbour.origin}, and in this program {name} is {other.origin}. "
                    "Rename one, or copy the transform's file into your program's folder and name that."
                )
            if neighbour.origin.endswith(".py"):
                files.append(Path(neighbour.origin))
    return reference.model_copy(update={"is_guest": True})


def _imported_by(file: Path) -> set[str]:
    nodes = list(ast.walk(ast.parse(file.read_bytes(), file)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    return {name.partition(".")[0] for name in names}


def _content(reference: Reference) -> bytes:
    file = file_of(reference)
    return reference.pickled or (file.read_bytes() if file and file.is_file() else b"")


def imports_ray(reference: Reference) -> bool:
    return bool(_IMPORTS_RAY.search(_content(reference)))


def digest(reference: Reference) -> str:
    """Changes when the function's file does."""
    return hashlib.sha256(_content(reference)).hexdigest()


def libraries_of(reference: Reference) -> list[str]:
    """The heavy libraries that a user's file imports, which the fork server can then import once for all trials.

    Not where the file sets environment variables, which the libraries may read as they are imported.
    """
    content = _content(reference)
    heavy = ("torchvision", "transformers", *LOADER_LIBRARIES.values())
    named = re.findall(rb"^(?:import|from)\s+([\w.]+)", content, re.MULTILINE) if b"environ[" not in content else []
    folder = os.path.dirname(reference.source) if os.path.isabs(reference.source) else os.getcwd()
    own = {name for name in heavy if importlib.machinery.PathFinder.find_spec(name, [folder, os.getcwd()])}
    return [name.decode() for name in named if name.decode().partition(".")[0] in set(heavy) - own]


def python_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]
