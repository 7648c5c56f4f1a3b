"""The lines to change in a tuned script."""

from collections.abc import Iterator
from typing import Any

from feedbench.actors.contracts.script import ScriptLoader
from feedbench.analysis.stats.script_changes import ScriptChanges

_TRAINERS_NAMES = {"batch_size": "per_device_train_batch_size"}


def _gain(gain: float | None) -> str:
    return "not measured alone" if gain is None else f"{gain:.2f}x"


def as_json(changes: ScriptChanges) -> list[dict[str, Any]]:
    found = [
        {"setting": name, "was": changes.own[name], "value": value, "gain": changes.gain(name)}
        for name, value in changes.changed.items()
    ]
    return sorted(found, key=lambda each: -(each["gain"] or 0))


def lines(changes: ScriptChanges, loader: ScriptLoader) -> str:
    return "\n".join(_lines(changes, loader))


def _lines(changes: ScriptChanges, loader: ScriptLoader) -> Iterator[str]:
    found, rate = as_json(changes), changes.tuned.rate
    if not found:
        yield f"# Change nothing: no setting that was tried is 3% faster than the script's {rate:,.0f} samples/s."
        return
    needs_fork = loader.settings.uses_fork_server and changes.tuned.cell.num_workers
    if (settings := [each for each in found if each["setting"] != "transform"]) or needs_fork:
        yield "# In TrainingArguments:" if loader.by_trainer else f"# In the DataLoader, at {loader.made_at}:"
        for each in settings:
            name = (
                _TRAINERS_NAMES.get(each["setting"], f"dataloader_{each['setting']}")
                if loader.by_trainer
                else each["setting"]
            )
            yield f"{name}={each['value']},  # was {each['was']}: {_gain(each['gain'])}"
        if needs_fork:
            yield f'{"dataloader_" * loader.by_trainer}multiprocessing_context="fork",  # as it was measured'
    if "transform" in changes.changed:
        yield (
            f"# The transform: {_gain(changes.gain('transform'))}. Its pixels were within "
            f"{loader.recipe_levels:g} of 255 levels of yours."
        )
        yield f"# Once the {loader.settings.dataset} is made:"
        yield "from feedbench import transforms as fast"
        yield "dataset.transform = recipe = fast.Recipe(dataset.transform)"
        if loader.reads_files:
            yield "dataset.loader = fast.read_bytes"
        yield "# In the loop, once the images are on the device:"
        yield "images = recipe.finish(images)"
    together = changes.gain(*changes.changed)
    yield f"# Together: {rate:,.0f} samples/s" + (
        f", which is {together:.2f}x the script as it is." if together else "."
    )
    if len(found) > 1:
        yield "# Each gain is over the same with that one change left out."
