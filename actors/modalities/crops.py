"""The random crop of the shared transform."""

import math
import random
from typing import Any

SIDE = 224
_AREA, _LOG_ASPECT = (0.08, 1.0), (math.log(3 / 4), math.log(4 / 3))  # the usual ranges for training on ImageNet

Box = tuple[int, int, int, int]  # top, left, height, width


def random_box(height: int, width: int, rng: Any = random) -> Box:
    for _ in range(10):
        area, aspect = height * width * rng.uniform(*_AREA), math.exp(rng.uniform(*_LOG_ASPECT))
        high, wide = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < high <= height and 0 < wide <= width:
            return rng.randint(0, height - high), rng.randint(0, width - wide), high, wide
    high, wide = min(height, round(width * 4 / 3)), min(width, round(height * 4 / 3))
    return (height - high) // 2, (width - wide) // 2, high, wide
