"""Do workers, ranks or epochs draw one stream of random numbers?"""

from collections import defaultdict
from collections.abc import Iterator

from feedbench.actors.contracts.fingerprint import GLOBAL_GENERATORS
from feedbench.actors.contracts.observed import Draw
from feedbench.analysis.audit import fields
from feedbench.analysis.audit.contents import tables_of
from feedbench.analysis.audit.delivery import Delivery
from feedbench.analysis.audit.findings import Finding
from feedbench.analysis.audit.identity import changed_between

Place = tuple[int, int, int]  # rank, worker, epoch


def _first_batch_that_counts(delivery: Delivery) -> int | None:
    """None where the draws do not shape the samples. A stream's first batch may hold a shuffle that all share."""
    reread = delivery.ranks[0].reread
    if delivery.setup and not delivery.setup.is_stream:
        if not reread or not reread.repeatable:
            return 1
        return 0 if reread.follows_seeds else None
    if delivery.identity.basis == "ids" and len(delivery.epochs) > 1:
        ranks = len(delivery.ranks)
        for tables in list(tables_of(delivery).values())[:1]:
            contents = [fields.combined(table, table) for table in tables]
            _, first, second = changed_between(delivery.identity.keys, [contents[:ranks], contents[ranks:]])
            return 1 if (first != second).any() else None
    return 1 if delivery.identity.has_varying_fields else None


def draws_that_count(delivery: Delivery) -> Iterator[tuple[Place, Draw]]:
    draws = [
        ((rank, draw.worker, number), draw)
        for number, epoch in enumerate(delivery.epochs)
        for rank, each in enumerate(epoch)
        for draw in (each.inside.draws if each.inside else ())
    ]
    if draws and (first := _first_batch_that_counts(delivery)) is not None:
        yield from (each for each in draws if each[1].batch >= first)


def same_randomness(delivery: Delivery) -> Iterator[Finding]:
    places: dict[tuple[str, int], set[Place]] = defaultdict(set)
    for place, draw in draws_that_count(delivery):
        places[draw.generator, draw.state].add(place)
    shared: dict[str, set[str]] = defaultdict(set)
    for (generator, _), group in places.items():
        for axis, name in enumerate(("ranks", "workers", "epochs")):
            if len({place[:axis] + place[axis + 1 :] for place in group}) < len(group):
                shared[generator].add(name)
    for generator, names in shared.items():
        among = " and ".join(name for name in ("workers", "ranks", "epochs") if name in names)
        is_global = generator in GLOBAL_GENERATORS
        said = (
            f"The {among} draw the same random numbers from "
            f"{f'the global generator of {generator}' if is_global else generator}"
        )
        if not is_global and delivery.workers and names != {"ranks"}:
            cause, told = (
                "generator_copied",
                (
                    "Each worker begins with that generator in the same state. Make it in the worker, from "
                    "get_worker_info().seed and the rank, or draw from a global generator"
                ),
            )
        elif names == {"ranks"}:
            cause, told = "seeds_alike", "Every rank seeds it alike. Seed with seed + rank once the data is split"
        elif delivery.workers:
            cause, told = (
                "seeds_alike",
                (
                    "It is seeded alike each time. In a worker_init_fn, seed from get_worker_info().seed; and give a "
                    "DataLoader's own generator a seed that moves on with the rank and the epoch"
                ),
            )
        else:
            cause, told = "seeds_alike", "It is seeded alike each time. Put the rank and the epoch into its seed"
        yield Finding("same_randomness", "warn", f"{said}, so their augmentations repeat. {told}.", cause)
