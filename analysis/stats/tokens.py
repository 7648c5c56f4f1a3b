"""Real tokens a second, and the share of padding."""

from collections.abc import Iterable

from feedbench.actors.contracts.record import RankEpoch


def token_figures(epochs: Iterable[RankEpoch], samples_per_sec: float | None) -> dict[str, float | None]:
    """Where only some batches were counted, they stand for their epoch."""
    samples = real = positions = 0.0
    for epoch in epochs:
        if epoch.tokens:
            scale = len(epoch.sizes) / epoch.tokens.batches
            samples += epoch.samples
            real, positions = real + scale * epoch.tokens.real, positions + scale * epoch.tokens.positions
    return {
        "tokens_per_sec": samples_per_sec * real / samples if samples and samples_per_sec is not None else None,
        "padding_pct": 100 * (1 - real / positions) if positions else None,
    }


def tokens_in_a_sample(figures: dict[str, float | None]) -> float | None:
    tokens, samples = figures.get("tokens_per_sec"), figures.get("samples_per_sec")
    return tokens / samples if tokens and samples else None
