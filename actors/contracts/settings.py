"""What every command's settings share: how they are described and validated."""

import difflib
import os
import re
import reprlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from feedbench.actors.contracts.base import Frozen
from feedbench.actors.contracts.errors import UsageError

T = TypeVar("T")
DEFAULT_DATA_DIR, DEFAULT_OUTPUT_DIR = "data-output", "results/raw"
DEFAULT_NODE_TIMEOUT = 900
LABEL_FIELD_HELP, IMAGE_FIELD_HELP = "the field with an image's class, or none", "the field with the image"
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


def _as_seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return _no_truth_value(value)
    part = r"(\d+\.?\d*|\.\d+)\s*(?:(s|m|h)(?:ec|in|r|econd|inute|our)?s?(?<!ms))?\s*"
    if not re.fullmatch(f"(?:{part}){{1,3}}", text := value.strip().lower()[:40]) or re.search(r"\d\s+\d", text):
        raise ValueError("should be a time such as 90s, 10m or 2h")
    parts = re.findall(part, text)
    if len(parts) > 1 and not all(unit for _, unit in parts):
        raise ValueError("should have a unit after each number, as in 1h30m")
    return sum(float(number) * {"m": 60, "h": 3600}.get(unit, 1) for number, unit in parts)


OneOrMore = Annotated[list[T], BeforeValidator(_as_list), Field(min_length=1), AfterValidator(_distinct)]
Count = Annotated[int, Field(ge=0, le=_LARGEST_NUMBER), BeforeValidator(_no_truth_value)]
Positive = Annotated[int, Field(ge=1, le=_LARGEST_NUMBER), BeforeValidator(_no_truth_value)]
Seconds = Annotated[float, Field(gt=0, le=10**8)]
Duration = Annotated[Seconds, BeforeValidator(_as_seconds)]
Location = Annotated[str, Field(min_length=1), BeforeValidator(_as_text)]


Tag = Literal[
    "compared",  # `compare` sets two runs side by side only if it is equal in both
    "incidental",  # it bears on no trial's numbers, so --resume lets it change
    "unsaved",  # it is about one call, and no part of the job that is stored
    "speed",  # it bears only on speed: `audit` takes it, so that a run's line can be audited, but does not list it
]


@dataclass(frozen=True)
class Setting:
    """Annotates a field. Its flag, its help and its place in Python's signatures all follow from the two."""

    help: str | None  # None for what only a job file or Python can give
    metavar: str = "N"
    group: str | None = None
    tags: tuple[Tag, ...] = ()
    only_for: tuple[str, ...] = ()  # the commands that have the flag, if not all
    audit_default: int | None = None

    def is_flag_of(self, command: str) -> bool:
        return self.help is not None and (not self.only_for or command in self.only_for)

    def default_for(self, command: str, usual: Any) -> Any:
        return self.audit_default if command == "audit" and self.audit_default else usual


class Settings(Frozen):
    """Flags, job files and Python calls all come through `build`."""

    @classmethod
    def build(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate({key: value for key, value in values.items() if value is not None})
        except ValidationError as error:
            raise UsageError(explain(error, list(cls.model_fields))) from None

    @classmethod
    def described(cls) -> dict[str, Setting]:
        fields = cls.model_fields.items()
        return {name: next(each for each in field.metadata if isinstance(each, Setting)) for name, field in fields}

    @classmethod
    def tagged(cls, tag: Tag) -> list[str]:
        return [name for name, setting in cls.described().items() if tag in setting.tags]

    @classmethod
    def flag(cls, name: str) -> str:
        """What is on by default can only be turned off."""
        return f"--{'no-' if cls.model_fields[name].default is True else ''}{name.replace('_', '-')}"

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
