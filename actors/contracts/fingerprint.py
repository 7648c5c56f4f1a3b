"""What the probe and the audit agree on. The probe runs in users' own environments, so this needs no pydantic."""

from typing import Any, Literal

import numpy as np

try:
    from xxhash import xxh3_64_intdigest as digest
except ImportError:  # in a watched script's environment
    from hashlib import sha1

    def digest(data: Any) -> int:  # type: ignore[misc]
        return int.from_bytes(sha1(data, usedforsecurity=False).digest()[:8], "little")


# A timed run fingerprints an epoch's first batches, its quick audit all, and an audit also looks into the workers.
# A watched script gets as much of that as fits in a small share of its time.
Depth = Literal["timed", "whole", "thorough", "watched"]
Columns = dict[str, np.ndarray]  # by field, a number for each sample
PASSAGE = "#passage"  # ends the name of a further field for rows of tokens, which is alike where they share a passage
GLOBAL_GENERATORS = ("random", "numpy.random", "torch")


def fingerprint_of(name: int | str) -> int:
    return digest(name.encode(errors="replace")) if isinstance(name, str) else name % (1 << 64)
