from dataclasses import dataclass

from feedbench.actors.contracts.manifest import Prepared


@dataclass
class LayoutSample:
    data: Prepared
