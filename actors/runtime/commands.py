"""Running one of feedbench's modules in a new Python."""

import sys
from pathlib import Path


def command_for(module: str, *arguments: str) -> list[str]:
    """It calls the module's `main`. The package is found where this file lies, whatever the working folder holds."""
    code = f"import sys; sys.path.insert(0, sys.argv.pop(1)); import {module} as m; del sys.path[0]; m.main()"
    return [sys.executable, "-u", "-P", "-c", code, str(Path(__file__).parents[3]), *arguments]
