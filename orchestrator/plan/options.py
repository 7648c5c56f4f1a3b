"""A job's `options`: each loader's own settings, with lists swept."""

from itertools import product
from typing import Any

from pydantic import ValidationError

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.script import ScriptOptions, is_script
from feedbench.actors.contracts.settings import explain, suggest
from feedbench.actors.loaders import BUILT_IN

MAX_TRIALS = 20_000


def axes_by_loader(options: dict[str, Any], loaders: list[str]) -> dict[str, dict[str, list[Any]]]:
    """An entry under a loader's name is for that loader. Any other is for all the loaders that take it."""
    common = {k: v for k, v in options.items() if not (isinstance(v, dict) and (k in loaders or k in BUILT_IN))}
    takes = {loader: BUILT_IN[loader].options.model_fields for loader in loaders if loader in BUILT_IN}
    takes |= {loader: ScriptOptions.model_fields for loader in loaders if is_script(loader)}
    known = [name for fields in takes.values() for name in fields]
    if len(takes) == len(loaders) and (unknown := [key for key in common if key not in known]):
        raise UsageError(
            f"no loader of this job has the option {unknown[0]!r}. {suggest(unknown[0], sorted(set(known)))}"
        )
    axes = {}
    for loader in loaders:
        taken = {k: v for k, v in common.items() if loader not in takes or k in takes[loader]}
        own = options.get(loader) if loader not in common else None
        axes[loader] = {k: v if isinstance(v, list) else [v] for k, v in (taken | (own or {})).items()}
        if empty := [key for key, values in axes[loader].items() if not values]:
            raise UsageError(f"the option {empty[0]} lists no value.")
    return axes


def combinations(loader: str, axes: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """Every distinct combination. A built-in loader's are checked, and completed with its defaults for the record."""
    found: dict[str, dict[str, Any]] = {}
    for values in product(*axes.values()):
        options = dict(zip(axes, values, strict=True))
        if loader in BUILT_IN or is_script(loader):
            model = BUILT_IN[loader].options if loader in BUILT_IN else ScriptOptions
            try:
                options = model.model_validate(options).model_dump()
            except ValidationError as error:
                raise UsageError(f"{loader}: {explain(error, list(model.model_fields), 'option')}") from None
        found[repr(options)] = options
        if len(found) > MAX_TRIALS:
            raise UsageError(
                f"the options of {loader} have more than {MAX_TRIALS:,} combinations. Sweep fewer at once."
            )
    return list(found.values())
