"""A function that is named on the driver and called on a worker: a loader, a model or a transform."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from functools import reduce
from typing import Any

from pydantic import Field

from feedbench.actors.contracts.base import Frozen


class Reference(Frozen):
    label: str  # as the user typed it
    source: str = ""  # a module's name, or a file's absolute path
    name: str = ""
    pickled: bytes | None = Field(None, exclude=True, repr=False)  # a function that was passed from Python
    is_guest: bool = False  # in a user's own program, whose modules must not be shadowed by the file's neighbours

    def load(self) -> Callable[..., Any]:
        if self.pickled:
            import cloudpickle

            return cloudpickle.loads(self.pickled)
        module = (
            _import_file(self.source, self.is_guest)
            if os.path.isabs(self.source)
            else importlib.import_module(self.source)
        )
        function: Any = reduce(getattr, self.name.split("."), module)
        return function


def _import_file(path: str, is_guest: bool) -> Any:
    """Import a file as if its folder were on the path, so that it finds its neighbours and its classes pickle."""
    folder, name = os.path.dirname(path), os.path.basename(path).removesuffix(".py").replace(".", "_")
    if is_guest and folder not in sys.path:
        sys.path.append(folder)
    elif not is_guest and folder not in sys.path[:1]:
        sys.path.insert(0, folder)
    if is_guest and (found := importlib.machinery.PathFinder.find_spec(name)) and found.origin != path:
        name += "_"
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != path:
        name += "_"  # a user's datasets.py must not take the library's place
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
