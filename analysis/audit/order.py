"""The order of the samples: is it new in each epoch, and do the batches mix?"""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from feedbench.actors.contracts.record import RankEpoch
from feedbench.analysis.audit.delivery import Delivery
from feedbench.analysis.audit.fields import EPOCHS_COMPARED
from feedbench.analysis.audit.findings import UNKNOWN, Finding
from feedbench.analysis.audit.identity import by_worker

LEAST_TO_TELL_ORDER = 10  # fewer samples come in the same order by chance too often
_LEAST_OF_A_CUT_EPOCH = 100
_EPOCH_NAMES = ("epoch", "current_epoch", "cur_epoch")
_LABEL_NAMES = ("label", "labels", "cls", "class", "class_id", "target", "targets", "y", "category")
_MOST_BATCHES = 500  # of each rank
_IF_MEANT = ". If you mean it, say feedbench.declare(loader, shuffles=False)"
_MIX = "Shuffle the data before writing it, or use a larger shuffle buffer"


def why_epochs_are_alike(delivery: Delivery) -> tuple[str, str] | None:
    """From the loader's own epoch counters, in the rank and in a worker."""
    first, second, *_ = *(epoch.inside for epoch in delivery.ranks[0].epochs[:2]), None
    if not (first and second):
        return None
    moved = [name for name, value in first.epochs_in_rank.items() if second.epochs_in_rank.get(name) != value]
    persistent = bool(delivery.setup and delivery.setup.persistent)
    for name, value in first.epochs_in_worker.items():
        if second.epochs_in_worker.get(name) == value and name in moved and persistent:
            return "epoch_not_passed", (
                f"Persistent workers keep their copy of the data set, so {name} stayed at {value} in them while it "
                "moved on in the rank. Keep the epoch in shared memory, such as a multiprocessing.Value, or set "
                "persistent_workers=False"
            )
        if second.epochs_in_worker.get(name) == value != first.epochs_in_rank.get(name, value) and not (
            moved or persistent
        ):
            return "workers_restart", (
                f"{name} is counted in the workers, and each epoch's new workers begin it anew. Set "
                "persistent_workers=True, or seed with the number that set_epoch() is given"
            )
    stuck = [name for name in first.epochs_in_rank if name.rpartition(".")[2].lstrip("_") in _EPOCH_NAMES]
    if stuck and not moved and first.epochs_in_worker == second.epochs_in_worker:
        remedy = "Give the loader a set_epoch() that passes the epoch on, and call it before each epoch"
        if delivery.is_watched:
            remedy = f"Call set_epoch(epoch) on the {stuck[0].partition('.')[0]} before each epoch"
        said = (
            f"{stuck[0].replace('sampler.sampler', 'sampler')} stayed at {first.epochs_in_rank[stuck[0]]}: "
            "set_epoch() does not reach it"
        )
        return "epoch_not_passed", f"{said}. {remedy}"
    return None


def _is_stored_order(delivery: Delivery) -> bool:
    if not (delivery.ids and delivery.ids.in_stored_order):
        return False
    parts = by_worker(delivery.epochs[0][0], delivery.codes(0)[0]).values()
    return all(np.count_nonzero(np.diff(codes) < 0) <= (len(codes) > 20) for codes in parts)  # but for padding


def _alike_epochs(delivery: Delivery) -> tuple[int, int, int] | None:
    for rank in range(len(delivery.ranks)):
        orders = enumerate(epoch[rank] for epoch in delivery.identity.keys[:EPOCHS_COMPARED])
        for (a, first), (b, second) in combinations(orders, 2):
            if delivery.is_watched and min(len(first), len(second)) >= _LEAST_OF_A_CUT_EPOCH:
                first, second = first[: len(second)], second[: len(first)]
            if (
                len(first) >= LEAST_TO_TELL_ORDER
                and np.array_equal(first[:99], second[:99])
                and (np.array_equal(first, second))
            ):
                return rank, a, b
    return None


def same_order(delivery: Delivery) -> Iterator[Finding]:
    if not delivery.means_to_shuffle or not (alike := _alike_epochs(delivery)):
        return
    (rank, a, b), declares = alike, delivery.declared.shuffles
    if _is_stored_order(delivery):
        cause, told = "not_shuffled", "That is the stored order. Turn shuffling on"
    else:
        unknown = (
            "Either it never shuffles, or its seed does not move on. Seed it with the number that set_epoch() is given"
        )
        cause, told = why_epochs_are_alike(delivery) or (UNKNOWN, unknown)
    yield Finding(
        "same_order",
        "fail" if declares else "warn",
        f"Epochs {a} and {b} brought rank {rank} "
        f"{min(delivery.epochs[a][rank].samples, delivery.epochs[b][rank].samples):,} samples in the same "
        f"order{', though the loader declares that it shuffles' if declares else ''}. "
        f"{told}{_IF_MEANT if not declares and cause in ('not_shuffled', UNKNOWN) else ''}.",
        cause,
    )


def _full_batches(rank: RankEpoch, values: np.ndarray, size: int) -> np.ndarray:
    """Some of them, one in each row, sorted."""
    starts = (rank.sizes.cumsum(dtype=np.int64) - rank.sizes)[rank.sizes >= size]
    starts = starts[starts + size <= len(values)]
    return np.sort(values[starts[:: max(len(starts) // _MOST_BATCHES, 1), None] + np.arange(size)], axis=1)


def label_fields(delivery: Delivery) -> list[str]:
    """By name; or in a tuple any small whole numbers, unless the samples' size varies, and they may be lengths."""
    epoch = delivery.epochs[0]
    rank, names = epoch[0], [name for name in epoch[0].contents if all(name in each.contents for each in epoch)]
    is_one_size = rank.inside is not None and len(np.unique(rank.inside.batch_bytes // np.maximum(rank.sizes, 1))) == 1
    return [
        name
        for name in names
        if name.rpartition(".")[2].lower() in _LABEL_NAMES
        or (name.isdigit() and name != delivery.ranks[0].id_key and is_one_size and rank.contents[name].max() < 1 << 20)
    ]


def poor_shuffle(delivery: Delivery) -> Iterator[Finding]:
    epoch = delivery.epochs[0]
    size = int(np.median(np.concatenate([rank.sizes for rank in epoch]))) if any(rank.samples for rank in epoch) else 0
    if not delivery.means_to_shuffle or size < 4 or (_alike_epochs(delivery) and _is_stored_order(delivery)):
        return
    for name in label_fields(delivery):
        batches = np.concatenate([_full_batches(rank, rank.contents[name], size) for rank in epoch])
        shares = np.unique(batches, return_counts=True)[1] / batches.size
        by_chance, seen = (1 - (1 - shares) ** size).sum(), 1 + (batches[:, 1:] != batches[:, :-1]).sum(axis=1)
        if len(batches) * (by_chance - 1) >= 30 and seen.mean() - 1 <= 0.35 * (by_chance - 1):
            yield Finding(
                "poor_shuffle",
                "warn",
                f"A batch of {size} holds {seen.mean():.1f} classes (field {name!r}) on average, where chance would "
                f"give {by_chance:.1f}, and {(seen == 1).mean():.0%} of the batches hold only one. {_MIX}.",
                "few_classes",
            )
    if delivery.ids and delivery.ids.in_stored_order and not delivery.stored_shuffled:
        pairs = zip(epoch, delivery.codes(0), strict=True)
        gaps = np.diff(np.concatenate([_full_batches(rank, codes, size) for rank, codes in pairs]))
        gap_by_chance = 0.69 * (delivery.samples or delivery.ids.span) / size
        readers = len(epoch) * max(delivery.workers, 1)
        if (
            len(gaps) >= 8
            and (gaps == 0).mean() < 0.2
            and 0 < (gap := np.median(gaps)) <= min(2 * max(readers, 2), gap_by_chance / 10)
        ):
            yield Finding(
                "poor_shuffle",
                "warn",
                f"Batches hold neighbours only: a batch's samples are stored {gap:.0f} apart, where a full shuffle "
                f"gives about {gap_by_chance:,.0f}. {_MIX}. If the data is stored in random order, give "
                "--stored-shuffled.",
                "neighbours",
            )
