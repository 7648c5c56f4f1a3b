"""`feedbench watch` puts this folder first on PYTHONPATH, so every Python of the command runs this as it starts.

That may be any Python 3, with no feedbench. Nothing more is loaded unless it imports torch's DataLoader.
"""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(_FOLDER)))
_WATCHED = ("torch.utils.data", "torchdata.stateful_dataloader.stateful_dataloader")


def _install() -> None:
    try:
        if "feedbench" not in sys.modules:
            import importlib.util

            spec = importlib.util.spec_from_file_location("feedbench", os.path.join(_PACKAGE, "__init__.py"))
            assert spec and spec.loader
            sys.modules["feedbench"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["feedbench"])
        from feedbench.actors.watch import hooks

        hooks.install()
    except Exception as error:
        try:
            with open(os.path.join(os.environ["FEEDBENCH_WATCH"], "fault"), "w") as file:
                file.write("Python " + sys.version.split()[0] + ": " + repr(error))
        except (OSError, KeyError):
            return


class _Finder:
    """Has the hooks installed once one of the watched modules has been imported."""

    def find_spec(self, name: str, path: "list[str] | None" = None, target: object = None) -> object:
        if name not in _WATCHED:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_install(module: "type(sys)") -> None:  # type: ignore[valid-type]
                run(module)
                _install()

            spec.loader.exec_module = run_and_install  # type: ignore[method-assign]
        return spec


def _run_their_own() -> None:
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.path[:] = [each for each in sys.path if each != _FOLDER]
    sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
    _run_their_own()
