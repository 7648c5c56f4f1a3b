"""The settings of `watch`."""

from typing import Annotated

from pydantic import BeforeValidator

from feedbench.actors.contracts.settings import DEFAULT_OUTPUT_DIR, Duration, Location, Positive, Setting, Settings


class WatchJob(Settings):
    seconds: Annotated[
        Duration | None, Setting("answer so long after the first batch; the training goes on (at its end)", "S")
    ] = None
    output_dir: Annotated[Location, Setting("for the record; with several nodes, one that they share", "DIR")] = (
        DEFAULT_OUTPUT_DIR
    )
    samples: Annotated[Positive | None, Setting("the size of the training data, where that cannot be seen")] = None
    id_key: Annotated[
        str, BeforeValidator(str), Setting("the key, or position in a tuple, of a batch's ids", "KEY")
    ] = "id"
