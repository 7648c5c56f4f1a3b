"""Is each sample what its id stands for?"""

from collections.abc import Iterator

import numpy as np

from feedbench.actors.contracts.observed import Fingerprints
from feedbench.actors.contracts.record import RankEpoch
from feedbench.analysis.audit import fields
from feedbench.analysis.audit.coverage import Coverage
from feedbench.analysis.audit.delivery import Delivery
from feedbench.analysis.audit.findings import UNKNOWN, Finding
from feedbench.analysis.audit.identity import changed_between, is_random
from feedbench.analysis.text import count, listed

_LARGEST_NUMBER = 1 << 40  # a larger fingerprint is a hash, and a smaller one a label or an id as it is
_LEAST_CHANGED = 6  # of those read again: a generator that was not found could change fewer by chance


def _is_in_the_ids_order(rank: RankEpoch, id_key: str) -> bool:
    """A collate function may sort its samples."""
    return any(np.array_equal(column, rank.contents.get(id_key, ())) for column in rank.fetched.values())


def tables_of(delivery: Delivery) -> dict[str, list[Fingerprints]]:
    """The first two epochs' fingerprints but the ids, as `fetched` and as `collated`, where they go with the keys."""
    passes, id_key = [rank for epoch in delivery.epochs[:2] for rank in epoch], delivery.ranks[0].id_key
    has_ids, found = delivery.identity.basis == "ids", {}
    if all(each.fetched and (not has_ids or _is_in_the_ids_order(each, id_key)) for each in passes if each.samples):
        found["fetched"] = fields.fingerprints_of(passes)
    if has_ids:
        found["collated"] = fields.fingerprints_of([each.model_copy(update={"fetched": {}}) for each in passes])
    for stage, tables in found.items():
        found[stage] = [{name: table[name] for name in fields.plain_names(table) if name != id_key} for table in tables]
    return {stage: tables for stage, tables in found.items() if fields.are_whole(passes, tables)}


def spoiled(delivery: Delivery, epoch: Coverage) -> Iterator[Finding]:
    """What one rank's epoch shows by itself."""
    for number, rank in enumerate(epoch.ranks):
        if rank.fetched and (found := _placeholders(rank) or _changed_after_fetching(rank, delivery.ranks[0].id_key)):
            yield Finding("wrong_content", "fail", f"On rank {number} in epoch {epoch.number}, {found[1]}.", found[0])
            return


def _placeholders(rank: RankEpoch) -> tuple[str, str] | None:
    places = rank.inside.after_errors if rank.inside else None
    if places is None or len(places) < 2:
        return None
    columns = [rank.fetched[name] for name in fields.plain_names(rank.fetched)]
    alike = [column for column in columns if fields.distinct(column[places]) == 1]
    if len(places) < rank.samples - 8:
        is_odd = any(fields.variety(np.delete(column, places)) > 0.9 for column in alike)
    else:  # all but a few, so there is nothing to hold them against
        is_odd = bool(alike) and all(
            column.max() < _LARGEST_NUMBER or fields.distinct(column[places]) == 1 for column in columns
        )
    if not is_odd:
        return None
    return "placeholder", (
        f"the data set caught an error for {count(len(places), 'sample')}, and gave one and the same value in their "
        "place. Mend those files, or leave them out of its list"
    )


def _changed_after_fetching(rank: RankEpoch, id_key: str) -> tuple[str, str] | None:
    """By a collate function, or by what wraps the DataLoader, such as a prefetcher."""
    names = [name for name in fields.plain_names(rank.contents) if name != id_key]
    if not names or any(len(rank.contents[name]) != rank.samples for name in names) or len(rank.sizes) < 4:
        return None
    ends = rank.sizes.cumsum()[:-1]
    read, came = (
        [frozenset(batch.tolist()) for batch in np.split(fields.combined(table, chosen), ends)]
        for table, chosen in ((rank.fetched, fields.plain_names(rank.fetched)), (rank.contents, names))
    )
    is_telling = any(rank.contents[name].max() >= _LARGEST_NUMBER for name in names)
    varied = [pair for pair in zip(read, came, strict=True) if min(map(len, pair)) >= 4]
    if is_telling and (stale := len(set(varied)) - len({batch for _, batch in varied})):
        return "batch_repeated", (
            f"{count(stale, 'batch')} came again byte for byte, though other samples had been read for them. Look at "
            "what wraps the DataLoader, such as a prefetcher"
        )
    copies = [batch for samples, batch in zip(read, came, strict=True) if len(samples) >= 4 and len(batch) == 1]
    if is_telling and len(set(copies)) >= 0.9 * len(came):
        return (
            "rows_alike",
            "different samples were read for each batch, and its rows are all one. Look at the collate function",
        )
    return None


def wrong_content(delivery: Delivery) -> Iterator[Finding]:
    assert delivery.ids
    ranks, codes = len(delivery.ranks), [delivery.codes(0), delivery.codes(1)]
    rereads = [rank.reread for rank in delivery.ranks if rank.reread and rank.reread.repeatable]
    if any(rank.inside and rank.inside.stand_ins is not None and len(rank.inside.stand_ins) for rank in delivery.every):
        return  # which `missing` tells
    for place, (stage, tables) in enumerate(tables_of(delivery).items()):
        contents = [fields.combined(table, table) for table in tables]
        both, first, second = changed_between(codes, [contents[:ranks], contents[ranks:]])
        if not (changed := first != second).any():
            continue
        examples = listed(map(delivery.ids.name, both[changed][:6].tolist()))
        said = (
            f"{changed.sum():,} of {count(len(both), 'sample')} differ between epochs 0 and 1 "
            f"({delivery.identity.basis} {examples})"
        )
        by_chance = is_random(delivery.ranks) or delivery.identity.data_differs_by_rank
        earlier, later = np.concatenate(contents[:ranks]), np.concatenate(contents[ranks:])
        are_others = np.isin(second[changed], earlier) | np.isin(first[changed], later)
        is_swapped = are_others.mean() >= 0.5 and fields.variety(earlier) >= 0.4 and len(both) >= 16
        most_changed = max((each.changed_by_reading for each in rereads), default=0)
        shared = [path for rank in delivery.ranks for path in rank.shared_files]
        is_map_style = bool(delivery.setup and not delivery.setup.is_stream)
        lasts = not delivery.workers or bool(delivery.setup and delivery.setup.persistent)
        if not place and lasts and most_changed >= (_LEAST_CHANGED if by_chance else 1):
            cause, told = (
                "changed_in_place",
                (
                    "Reading a sample changes it: read twice with the same seeds, it differs, whatever was read "
                    "before. Copy the stored sample before you transform it"
                ),
            )
        elif by_chance:
            continue
        elif shared and delivery.workers > 1 and (is_swapped or rereads):
            cause, told = (
                "shared_file",
                (
                    f"{shared[0]} was opened before the workers were forked, so they move each other's offset in it. "
                    "Open it in each worker, or read it with os.pread()"
                ),
            )
        elif is_swapped:
            where = "The samples were right before they were collated. " if place else ""
            cause, told = (
                "mixed_up",
                f"They hold other samples' contents, with no randomness involved. {where}".rstrip(". "),
            )
        elif is_map_style and rereads and stage == "fetched" and not _is_told_the_epoch(delivery):
            cause, told = (
                UNKNOWN,
                (
                    "No randomness was seen, and the cause is unknown. Look for a buffer that __getitem__ uses "
                    "again, or stored samples that it changes"
                ),
            )
        else:
            continue
        yield Finding("wrong_content", "fail", f"{said}. {told}.", cause)
        return


def _is_told_the_epoch(delivery: Delivery) -> bool:
    """Then it may change its samples by design, in a way that was not seen."""
    given = delivery.ranks[0].help
    insides = [rank.inside for rank in delivery.every if rank.inside]
    has_counter = any(name.startswith("dataset") for each in insides for name in each.epochs_in_rank)
    return has_counter or bool(given and given.set_epoch_on in ("loader", "dataset"))
