"""What every command's settings share: how they are validated, and where relative paths lead."""

import difflib
import os
import reprlib
from collections.abc import Hashable, Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.base import Frozen
from feedbench.actors.contracts.errors import UsageError

T = TypeVar("T")
DEFAULT_NODE_TIMEOUT = 900
_LARGEST_NUMBER = 10**15  # far past any data set, and safe in the 64-bit arithmetic on ids


_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _distinct(values: list[T]) -> list[T]:
    return list({value if isinstance(value, Hashable) else id(value): value for value in values}.values())


def _no_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


OneOrMore = Annotated[list[T], BeforeValidator(_as_list), Field(min_length=1), AfterValidator(_distinct)]
Count = Annotated[int, Field(ge=0, le=_LARGEST_NUMBER), BeforeValidator(_no_truth_value)]
Positive = Annotated[int, Field(ge=1, le=_LARGEST_NUMBER), BeforeValidator(_no_truth_value)]
Seconds = Annotated[float, Field(gt=0, le=10**8)]
Location = Annotated[str, Field(min_length=1), BeforeValidator(_as_text)]


class Settings(Frozen):
    """Flags, job files and Python calls all come through `build`."""

    @classmethod
    def build(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate({key: value for key, value in values.items() if value is not None})
        except ValidationError as error:
            raise UsageError(explain(error, list(cls.model_fields))) from None

    def given(self, name: str) -> bool:
        return name in self.model_fields_set


def explain(error: ValidationError, known: list[str], noun: str = "setting") -> str:
    problem = error.errors()[0]
    name = str(problem["loc"][0]) if problem["loc"] else ""
    if problem["type"] == "extra_forbidden":
        return f"unknown {noun} {name!r}. {suggest(name, known)}"
    cause = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
    if name == "options":  # their values may be secret
        return f"{'.'.join(map(str, problem['loc'][:2]))}: {cause}."
    return f"{name} = {_SHORT.repr(problem['input'])}: {cause}." if name else f"{cause}."


def suggest(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name, known, 1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(known)}."


def in_job_copy() -> bool:
    """Whether we run in the copy that `ray job submit --working-dir` makes, and later deletes."""
    return "/runtime_resources/working_dir_files/" in os.getcwd()


def lasting(location: str) -> str:
    """Where a path that we write to leads. Under `ray job submit`, a relative one leaves the job's temporary copy."""
    if storage.is_remote(location) or os.path.isabs(os.path.expanduser(location)) or not in_job_copy():
        return storage.absolute(location)
    home = storage.absolute(os.environ.get("FEEDBENCH_HOME", "~/feedbench"))
    return storage.absolute(f"{home}/{os.path.normpath(location)}")
