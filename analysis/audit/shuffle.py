"""The shuffle score: how many equal slices of the stored order a batch draws on, against a uniform shuffle."""

import numpy as np

_SLICES = 24
_MOST_BATCHES = 2000  # for each rank and epoch: more would not move the second decimal


def shuffle_score(deliveries: list[tuple[np.ndarray, np.ndarray]], samples: int, ranks: int) -> float | None:
    """0 for the stored order, 1 for a uniform shuffle. `deliveries` holds codes and batch sizes by rank and epoch."""
    size = max(int(sizes.max(initial=0)) for _, sizes in deliveries)
    slices = min(_SLICES, samples // (2 * size * ranks)) if size else 0
    if size < 2 or slices < 2:
        return None
    drawn = []
    for codes, sizes in deliveries:
        starts = (sizes.cumsum(dtype=np.int64) - sizes)[sizes > 1]
        chosen = np.linspace(0, len(starts) - 1, min(len(starts), _MOST_BATCHES)).astype(int)
        lengths = sizes[sizes > 1][chosen]
        batch = np.repeat(np.arange(len(chosen)), lengths)
        at = np.repeat(starts[chosen] - (lengths.cumsum() - lengths), lengths) + np.arange(len(batch))
        touched = np.zeros((len(chosen), slices), np.bool_)
        touched[batch, np.clip(codes[at].astype(np.int64) * slices // samples, 0, slices - 1)] = True
        drawn.append(np.column_stack([touched.sum(axis=1), lengths]))
    seen, lengths = np.concatenate(drawn).T
    # The chance that a batch, drawn without replacement, misses a given slice.
    taken = np.arange(size)
    misses = np.cumprod(np.clip(1 - samples / slices / (samples - taken), 0, 1))
    uniform = (slices * (1 - misses[lengths - 1])).sum()
    stored = (1 + (lengths - 1) * slices / samples).sum()  # a run of neighbours sometimes crosses into the next slice
    return float(np.clip((seen.sum() - stored) / (uniform - stored), 0, 1))
