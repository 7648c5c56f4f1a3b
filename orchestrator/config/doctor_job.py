"""The settings of `doctor`."""

from typing import Annotated

from feedbench.actors.contracts.settings import (
    DEFAULT_DATA_DIR,
    DEFAULT_OUTPUT_DIR,
    Location,
    Seconds,
    Setting,
    Settings,
)


class DoctorJob(Settings):
    data_dir: Annotated[Location, Setting("to be read from every node", "DIR")] = DEFAULT_DATA_DIR
    output_dir: Annotated[Location, Setting("to be written, and seen from every node", "DIR")] = DEFAULT_OUTPUT_DIR
    node_timeout: Annotated[Seconds | None, Setting("how long to wait for nodes", "SECONDS")] = None
