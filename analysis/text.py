"""Small pieces of wording that messages share."""

import re
from collections.abc import Iterable

from feedbench.actors.contracts.layout import Loss

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Names and error texts come from users' files: none may steer a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def count(number: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith(("tch", "s")) else "s")
    return f"{number:,} {noun if number == 1 else plural}"


def listed(items: Iterable[object], most: int = 5) -> str:
    names = [str(item) for item in items]
    return ", ".join(names[:most] + (["..."] if len(names) > most else []))


def size(number: float) -> str:
    if number >= 1e12:
        return f"{number / 1e12:,.1f} TB"
    return f"{number / 1e9:,.1f} GB" if number >= 1e9 else f"{number / 1e6:,.1f} MB"


def duration(seconds: float) -> str:
    for unit, length, least in (("d", 86400, 3), ("h", 3600, 2), ("min", 60, 2), ("s", 1, 0.1)):
        if seconds >= least * length:
            return f"{seconds / length:,.{int(seconds < 10 * length)}f} {unit}"
    return f"{1000 * seconds:.{0 if seconds >= 0.01 else 1 if seconds >= 0.001 else 2}f} ms"


def fidelity_in_words(loss: Loss | None) -> str:
    return f"lossy at {loss.psnr_db:.1f} dB" if loss else "exact"
