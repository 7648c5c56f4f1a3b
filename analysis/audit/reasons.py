"""Why samples came again or never came. A cause is named only where the deliveries or the loader's settings show it."""

import numpy as np

from feedbench.analysis.audit.coverage import Coverage
from feedbench.analysis.audit.delivery import Delivery
from feedbench.analysis.audit.findings import UNKNOWN
from feedbench.analysis.audit.ids import Tally
from feedbench.analysis.text import count

Reason = tuple[str, str]  # a cause, and the sentences that tell it

BY_RANK = "Split by rank, with a DistributedSampler or the library's own split by node"
_EVEN_OUT = "It does not happen where ranks x batch size divides the number of samples"


class Reasons:
    """Each test gives its cause, or None."""

    def __init__(self, delivery: Delivery, epoch: Coverage) -> None:
        self._delivery, self._epoch = delivery, epoch
        self._ranks, self._workers = len(epoch.ranks), max(delivery.workers, 1)
        self._readers = self._ranks * self._workers
        self._ranks_are_equal = len({rank.samples for rank in epoch.ranks}) == 1
        has_a_full_size = epoch.size == delivery.batch_size or all(len(rank.sizes) > 1 for rank in epoch.ranks)
        self._batches_are_full = has_a_full_size and all((rank.sizes == epoch.size).all() for rank in epoch.ranks)

    def is_padding(self) -> bool:
        epoch, again, size = self._epoch, self._epoch.duplicates, self._epoch.size
        if not (epoch.whole and self._ranks_are_equal) or epoch.stand_ins:
            return False
        if epoch.samples and not epoch.missing:
            steps = self._ranks, self._readers, self._ranks * size, self._readers * size
            is_needed = any(again == -epoch.samples % step for step in steps)
        elif epoch.samples:  # beside a larger loss
            is_needed = again < self._ranks * (size if self._batches_are_full else 1) and 2 * again < epoch.missing
        else:
            is_needed = again < self._ranks * (size if self._batches_are_full else 1)
        if not is_needed or not (tally := epoch.tally):
            return is_needed
        at_the_end = (
            codes[-int(rank.sizes[-self._workers - 1 :].sum()) :]
            for rank, codes in zip(epoch.ranks, epoch.codes, strict=True)
        )
        return sum(int((tally.copies(codes) > 1).sum()) for codes in at_the_end) >= again

    def padding(self) -> Reason:
        return (
            "padding",
            "That is padding, to give all ranks as many: harmless in training, but leave it out when you evaluate. "
            f"{_EVEN_OUT}",
        )

    def choice(self) -> Reason | None:
        """A way of choosing samples that both repeats and loses some."""
        delivery, setup = self._delivery, self._delivery.setup
        if not delivery.ids or not self._epoch.tally:
            return None
        draws = "It samples with replacement"
        declare = "If you mean it, say so with feedbench.declare(loader, replacement=True)"
        if setup and setup.replacement:
            return "replacement", f"{draws}, through {setup.replacement}. {declare}"
        if (
            delivery.identity.basis == "contents"
            and any(rank.inside and rank.inside.draws for rank in delivery.every)
            and (not delivery.has_two_whole_epochs or not delivery.overlap.is_drawn_with_replacement())
        ):
            return None  # a coin's toss over an image would leave much the same pattern as seeds that differ
        if who := delivery.overlap.seeds_differ():
            whole = setup and setup.sampler_length and setup.sampler_length >= 0.9 * (delivery.samples or np.inf)
            if who == "ranks" and whole:
                return "ranks_alike", f"Each rank's sampler goes through the whole data set. {BY_RANK}"
            if who == "ranks" and len({rank.setup and rank.setup.subset for rank in delivery.ranks}) > 1:
                return "seeds_differ", (
                    "Each rank holds another subset of the data, and they overlap as independent draws would. If "
                    "they come from random_split, one rank trains on what another holds out. Choose them with one "
                    "seed on all ranks"
                )
            return "seeds_differ", (
                f"No {who[:-1]} repeats itself, and the {who} overlap as independent shuffles would. Shuffle with one "
                f"seed on all {who}, and then give each its own part"
            )
        if delivery.overlap.is_drawn_with_replacement():
            return "replacement", f"{draws}: the repeats are those that independent draws give. {declare}"
        return None

    def stretch(self) -> Reason | None:
        epoch, tally = self._epoch, self._epoch.tally
        if not (tally and epoch.ids and epoch.ids.in_stored_order and (stretch := tally.stretch(lambda n: n > 1))):
            return None
        repeated = int((tally.copies(np.arange(stretch[0], stretch[1] + 1)) > 1).sum())
        if repeated < 8 or repeated < 0.9 * (stretch[1] - stretch[0] + 1) or repeated > 0.6 * epoch.unique:
            return None
        return "stretch_repeated", (
            f"All are from one stretch, {epoch.named_stretch(stretch)}, which came "
            f"{1 + epoch.duplicates / repeated:.1f} times over, as a shard that is listed twice or a mixture's small "
            "source does. A mixture can be declared: feedbench.declare(loader, mixture=...)"
        )

    def by_its_settings(self) -> Reason | None:
        setup, epoch = self._delivery.setup, self._epoch
        if setup and (setup.replicas or 0) > self._ranks:
            return (
                "too_many_replicas",
                f"Its DistributedSampler has num_replicas={setup.replicas}, for {count(self._ranks, 'rank')}",
            )
        if setup and setup.batch_size and not epoch.nones and all(len(rank.sizes) > 1 for rank in epoch.ranks):
            asked = setup.batch_size * sum(len(rank.sizes) for rank in epoch.ranks)
            if epoch.size < setup.batch_size and abs(asked - (epoch.samples or 0)) < self._readers * setup.batch_size:
                return (
                    "dropped_in_collate",
                    f"The DataLoader reads batches of {setup.batch_size}, and none came with more than {epoch.size}",
                )
        return None

    def dropped(self) -> Reason | None:
        delivery, epoch, setup = self._delivery, self._epoch, self._delivery.setup
        if epoch.nones or epoch.stand_ins or not epoch.size:
            return None
        totals = {sum(rank.samples for rank in delivery.epochs[number]) for number in delivery.compared}
        is_needed = not epoch.duplicates and totals == {epoch.delivered} and self._is_what_even_batches_leave()
        # A stream's workers may have unequal shares, and each drops its own rest.
        is_set = bool(setup and setup.drop_last and (setup.is_stream or epoch.duplicates))
        most = self._readers * (epoch.size - 1) if self._batches_are_full else self._ranks - 1
        if not is_needed and not (is_set and epoch.missing <= most and not 0 < epoch.duplicates <= 2 * epoch.missing):
            return None
        if self.same_lost() and not delivery.keeps_its_order and not (is_needed and self._are_the_last()):
            return None
        return "drop_last", f"That is what keeping the batches full or the ranks equal leaves out. {_EVEN_OUT}"

    def _is_what_even_batches_leave(self) -> bool:
        """Whether the ranks, or all workers, each got an even share, cut to the least or to whole batches."""
        epoch, samples, size = self._epoch, self._epoch.samples or 0, self._epoch.size
        by_rank = [rank.samples for rank in epoch.ranks]
        by_worker = [int(n) for rank in epoch.ranks for n in np.bincount(rank.workers + 1, rank.sizes) if n]
        is_map_style = self._delivery.setup and not self._delivery.setup.is_stream  # whose workers take whole batches
        for got in filter(None, (by_rank, [] if is_map_style else by_worker)):
            share, larger = divmod(samples, len(got))
            splits = [[share] * len(got)]
            if self._batches_are_full:
                splits += [share] * (len(got) - larger) + [share + 1] * larger, [share + bool(larger)] * len(got)
                splits = [[each - each % size for each in split] for split in splits]
            if sorted(got) in splits:
                return True
        return False

    def _are_the_last(self) -> bool:
        """In stored order, as when the data set is cut to size before shuffling. True where that is not seen."""
        epoch = self._epoch
        stretch = epoch.tally and epoch.ids and epoch.ids.known and epoch.tally.stretch(lambda counts: counts == 0)
        return not stretch or stretch[0] >= (epoch.samples or 0) - 2 * epoch.missing - self._readers

    def split_twice(self) -> Reason | None:
        epoch, ranks = self._epoch, self._ranks
        leeway = self._readers * epoch.size if self._batches_are_full else ranks
        share = (epoch.samples or 0) / ranks
        has_idle_workers = any(0 in (rank.worker_batches or ()) for rank in epoch.ranks)
        if ranks == 1 or abs(epoch.unique - share) > min(leeway, 0.15 * share) or has_idle_workers or epoch.nones:
            return None
        is_stream = not self._delivery.setup or self._delivery.setup.is_stream
        by = "by rank or by worker" if self._workers == ranks and is_stream else "by rank"
        return "split_twice", (
            f"Just 1 in {ranks} came, which is what a split twice {by} leaves, as when Accelerator.prepare() or a "
            "Trainer gets a loader that is already split. Split once"
        )

    def same_lost(self) -> Reason | None:
        delivery, epoch = self._delivery, self._epoch
        if not (delivery.ids and delivery.has_two_whole_epochs and epoch.number in delivery.compared):
            return None
        other = Coverage(delivery, next(number for number in delivery.compared if number != epoch.number))
        span = delivery.ids.span
        back = Tally(epoch.own_codes + other.own_codes, span).unique - Tally(epoch.own_codes, span).unique
        leeway = self._ranks * epoch.size if delivery.setup and delivery.setup.drop_last else 0
        if back > min(0.1 * epoch.missing + leeway, 0.6 * epoch.missing):
            return None
        hint = (
            "Look for files that cannot be read, errors that a handler swallows, a filter, or a source that is "
            "cut short"
        )
        _, told = self.unreadable() or ("", hint)
        return "same_ids_lost", f"The same samples are missing in every epoch. {told}"

    def unreadable(self) -> Reason | None:
        epoch = self._epoch
        if 2 * (epoch.stand_ins + epoch.nones) < epoch.missing:
            return None
        gave = f"another sample in place of {epoch.stand_ins:,}" if epoch.stand_ins else f"None for {epoch.nones:,}"
        return (
            "unreadable",
            f"The data set gave {gave} of them, as it may for a file that it cannot read: mend those, or leave them "
            "out of its list",
        )

    def no_cause_for_repeats(self) -> Reason:
        if not self._epoch.tally:
            return UNKNOWN, "The cause is unknown. Check --samples, and that each rank and worker reads its own part"
        return (
            UNKNOWN,
            "The cause is unknown. If you mean it, say feedbench.declare(loader, "
            f"max_duplicates={self._epoch.duplicates})",
        )

    def no_cause_for_losses(self) -> Reason:
        return UNKNOWN, (
            "The cause is unknown. Look for shards that no reader gets, a limit on the steps, or errors that are "
            "skipped; and check --samples"
        )
