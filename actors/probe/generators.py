"""The random number generators that a loader can reach, and their states."""

import pickle
import random
from typing import Any

import numpy as np
import torch

from feedbench.actors.contracts.fingerprint import GLOBAL_GENERATORS, digest
from feedbench.actors.probe.reachable import reachable

_KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


def generators(**roots: Any) -> dict[str, Any]:
    """The global ones, and those that the roots reach."""
    shared: tuple[Any, ...] = random.random, np.random.random
    found = dict(zip(GLOBAL_GENERATORS, (*(each.__self__ for each in shared), torch.default_generator), strict=True))
    for path, value in reachable(**roots):
        is_one = issubclass(type(value), _KINDS) and not isinstance(value, random.SystemRandom)
        if is_one and not any(value is other for other in found.values()):
            found[path] = value
    return found


def states(found: dict[str, Any]) -> dict[str, int]:
    return {name: digest(_state(generator)) >> 1 for name, generator in found.items()}


def _state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    is_old = isinstance(generator, np.random.RandomState)
    return pickle.dumps(generator.get_state(legacy=False) if is_old else generator.bit_generator.state)


def seed(found: dict[str, Any], number: int) -> None:
    for generator in found.values():
        if isinstance(generator, torch.Generator):
            generator.manual_seed(number)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(number).state
        else:
            generator.seed(number)
