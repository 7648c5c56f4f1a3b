"""Real signatures for the Python calls, made from their settings."""

import inspect
from collections.abc import Callable, Iterator
from functools import reduce
from operator import or_
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from feedbench.actors.contracts.job import Step
from feedbench.actors.contracts.settings import Settings

F = TypeVar("F", bound=Callable[..., Any])


def types_in(annotation: Any) -> Iterator[Any]:
    """The plain types within an annotation: `list`, `int` and `NoneType` for `OneOrMore[Positive] | None`."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (None, list, dict, Literal):
        yield annotation if origin is Literal else origin or annotation
    if origin not in (dict, Literal):
        for part in parts[:1] if origin is Annotated else parts:
            yield from types_in(part)


def _accepted(annotation: Any) -> Any:
    """A step is given as text, and where a list is taken so is one value."""
    found = list(types_in(annotation))
    plain = [
        each if each in (int, float, bool, dict, Any) or get_origin(each) else str
        for each in found
        if each not in (list, type(None))
    ]
    one = reduce(or_, plain)
    accepted = one | list[one] if list in found else one  # type: ignore[valid-type]
    return accepted | None if type(None) in found else accepted


def takes(settings: type[Settings], command: str) -> Callable[[F], F]:
    """Shows each of the command's settings, in place of `**settings`, to `help()` and to editors that ask."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        parameters = list(signature.parameters.values())[:-1]
        for name, setting in settings.described().items():
            field = settings.model_fields[name]
            if name != "dry_run" and (setting.help is None or setting.is_flag_of(command)):
                default = setting.default_for(command, field.default)
                shown = {
                    "default": str(default) if isinstance(default, Step) else default,
                    "annotation": _accepted(field.annotation),
                }
                parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, **shown))
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return function

    return decorate
