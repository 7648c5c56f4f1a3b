"""Why samples came again or never came. A cause is named only where the deliveries or the loader's settings show it."""

from collections.abc import Iterator

import numpy as np

from feedbench.analysis.audit.coverage import Coverage
from feedbench.analysis.audit.delivery import Delivery
from feedbench.analysis.audit.fields import distinct
from feedbench.analysis.audit.findings import UNKNOWN, Finding
from feedbench.analysis.audit.ids import Tally
from feedbench.analysis.audit.order import why_epochs_are_alike
from feedbench.analysis.audit.overlap import Alike
from feedbench.analysis.text import count

Reason = tuple[str, str]  # a cause, and the sentences that tell it

_HARMLESS = ("padding", "drop_last")
_BY_RANK = "Split by rank, with a DistributedSampler or the library's own split by node"
_BY_WORKER = "Split the data set's __iter__ by torch.utils.data.get_worker_info()"
_ENDLESS = "The loader does not seem to end, so it was stopped. Give it an epoch's length, or use --max-batches"
_EVEN_OUT = "It does not happen where ranks x batch size divides the number of samples"


class Causes:
    def __init__(self, delivery: Delivery, epoch: Coverage) -> None:
        self._delivery, self._epoch = delivery, epoch
        self._ranks, self._workers = len(epoch.ranks), max(delivery.workers, 1)
        self._readers = self._ranks * self._workers
        self._ranks_are_equal = len({rank.samples for rank in epoch.ranks}) == 1
        has_a_full_size = epoch.size == delivery.batch_size or all(len(rank.sizes) > 1 for rank in epoch.ranks)
        self._batches_are_full = has_a_full_size and all((rank.sizes == epoch.size).all() for rank in epoch.ranks)

    def findings(self) -> Iterator[Finding]:
        delivery, epoch, declared = self._delivery, self._epoch, self._delivery.declared
        again, lost = epoch.duplicates, epoch.missing
        is_padding = bool(again) and self._is_padding()
        if (not delivery.ids or (again and not is_padding)) and delivery.alike:
            yield self._alike(delivery.alike)
        elif again and any(rank.stopped == "endless" for rank in epoch.ranks):
            yield self._duplicates(("endless", _ENDLESS))
        elif declared.replacement or declared.mixture:
            yield from self._of_replacement() if declared.replacement else ()
        elif again and not is_padding and (shared := self._choice()):
            yield self._duplicates(shared, with_missing=True)
            yield from self._of_replacement() if shared[0] == "replacement" else ()
        elif lost and lost / 2 <= again <= 2 * lost and (replaced := self._same_lost() or self._unreadable()):
            yield self._missing(replaced, with_duplicates=True)
        else:
            if again:
                yield self._duplicates(
                    self._padding() if is_padding else self._stretch() or self._no_cause_for_repeats()
                )
            if lost:
                shown = (
                    self._by_its_settings()
                    or self._dropped()
                    or self._split_twice()
                    or self._same_lost()
                    or self._unreadable()
                )
                yield self._missing(shown or self._no_cause_for_losses())

    def _finding(self, kind: str, said: str, reason: Reason, bounds: list[tuple[int, int]]) -> Finding:
        """`bounds` has each count that the finding tells of, with the most that the loader declares."""
        cause, told = reason
        if all(number <= most for number, most in bounds):
            told = "" if cause == UNKNOWN else f" {told}."
            return Finding(kind, "warn", f"{said}. The loader declares this.{told}", cause, declared=True)
        beyond = f". The loader declares at most {bounds[0][1]:,}" if 0 < bounds[0][1] < bounds[0][0] else ""
        if cause in _HARMLESS:
            told += f". To pass --strict, say feedbench.declare(loader, max_{kind}={bounds[0][0]})"
        return Finding(kind, "warn" if cause in _HARMLESS else "fail", f"{said}{beyond}. {told}.", cause)

    def _duplicates(self, reason: Reason, with_missing: bool = False) -> Finding:
        epoch, declared = self._epoch, self._delivery.declared
        said, bounds = epoch.what_came_again(), [(epoch.duplicates, declared.max_duplicates)]
        if with_missing and epoch.missing:
            said += f"; and {epoch.missing:,} of the {epoch.samples:,} never came"
            bounds.append((epoch.missing, declared.max_missing))
        return self._finding("duplicates", said, reason, bounds)

    def _missing(self, reason: Reason, with_duplicates: bool = False) -> Finding:
        epoch, declared = self._epoch, self._delivery.declared
        said, bounds = epoch.what_never_came(), [(epoch.missing, declared.max_missing)]
        if with_duplicates:
            said += f". In their place, {count(epoch.duplicates, 'other')} came again"
            bounds.append((epoch.duplicates, declared.max_duplicates))
        return self._finding("missing", said, reason, bounds)

    def _alike(self, alike: Alike) -> Finding:
        """No declaration allows it."""
        delivery, epoch, sentences = self._delivery, self._epoch, list[str]()
        if epoch.duplicates:
            sentences.append(epoch.what_came_again() + (f"; and {epoch.missing:,} never came" if epoch.missing else ""))
        draws = delivery.replaces or bool(delivery.ids and delivery.overlap.is_drawn_with_replacement())
        if alike.ranks:
            a, b = alike.ranks
            same = "identical batches" if epoch.codes and np.array_equal(epoch.codes[a], epoch.codes[b]) else None
            sentences.append(f"Ranks {a} and {b} got {same or f'the same {alike.seen_in}'}")
            sentences.append(
                "They draw at random, so give each rank a seed of its own: seed + rank" if draws else _BY_RANK
            )
        if alike.workers:
            rank, a, b = alike.workers
            sentences.append(f"Workers {a} and {b} of rank {rank} delivered the same {alike.seen_in}")
            is_stream = not delivery.setup or delivery.setup.is_stream
            own_seed = "They draw at random, so give each worker a seed of its own, such as get_worker_info().seed"
            sentences.append(_BY_WORKER if is_stream and not draws else own_seed)
        if any(rank.stopped == "endless" for rank in epoch.ranks):
            sentences.append(_ENDLESS)
        return Finding(
            "duplicates", "fail", f"{'. '.join(sentences)}.", "ranks_alike" if alike.ranks else "workers_alike"
        )

    def _is_padding(self) -> bool:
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

    def _padding(self) -> Reason:
        return (
            "padding",
            "That is padding, to give all ranks as many: harmless in training, but leave it out when you evaluate. "
            f"{_EVEN_OUT}",
        )

    def _choice(self) -> Reason | None:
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
                return "ranks_alike", f"Each rank's sampler goes through the whole data set. {_BY_RANK}"
            return "seeds_differ", (
                f"No {who[:-1]} repeats itself, and the {who} overlap as independent shuffles would. Shuffle with one "
                f"seed on all {who}, and then give each its own part"
            )
        if delivery.overlap.is_drawn_with_replacement():
            return "replacement", f"{draws}: the repeats are those that independent draws give. {declare}"
        return None

    def _of_replacement(self) -> Iterator[Finding]:
        """What is wrong even where replacement is meant."""
        delivery, epoch = self._delivery, self._epoch
        if epoch.whole and self._workers > 1 and epoch.delivered == self._workers * (epoch.samples or 0):
            yield Finding(
                "len_mismatch",
                "warn",
                f"The epoch has {epoch.delivered:,} samples for a data set of {epoch.samples:,}, so it is too long by "
                f"the number of workers, {self._workers}. A length that is set on the data set, as by with_epoch(), "
                "counts for each worker: divide it by the workers, or set it on the loader.",
                "epoch_per_worker",
            )
        if epoch.tally and 4 * epoch.unique < min(epoch.delivered, epoch.samples or 0) and self._draws_no_others():
            setup = delivery.setup
            cause, told = "same_ids_lost", "The same few are drawn in every epoch. Look at the weights"
            if setup and setup.weights and setup.weights < (setup.length or 0):
                cause, told = (
                    "too_few_weights",
                    (
                        f"Its WeightedRandomSampler has {setup.weights:,} weights, and draws only that many indices. "
                        "Give it a weight for each sample, and not for each class"
                    ),
                )
            yield Finding(
                "missing", "fail", f"Only {epoch.unique:,} of {epoch.samples:,} samples are drawn. {told}.", cause
            )
        elif (
            epoch.tally
            and epoch.missing
            and delivery.has_two_whole_epochs
            and not delivery.keeps_its_order
            and (not delivery.overlap.epochs_differ_by and epoch.duplicates)
        ):
            cause, told = why_epochs_are_alike(delivery) or ("same_ids_lost", "Seed the draws with the epoch")
            said = (
                f"Every epoch draws the same {epoch.unique / (epoch.samples or 1):.0%} of the samples, so the "
                f"other {epoch.missing:,} never come"
            )
            yield Finding("missing", "fail", f"{said}. {told}.", cause)

    def _draws_no_others(self) -> bool:
        delivery = self._delivery
        every = [keys for number in delivery.compared for keys in delivery.identity.keys[number]]
        return len(delivery.compared) > 1 and distinct(*every) <= 1.02 * self._epoch.unique

    def _stretch(self) -> Reason | None:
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

    def _by_its_settings(self) -> Reason | None:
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

    def _dropped(self) -> Reason | None:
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
        if self._same_lost() and not delivery.keeps_its_order and not (is_needed and self._are_the_last()):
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

    def _split_twice(self) -> Reason | None:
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

    def _same_lost(self) -> Reason | None:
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
        _, told = self._unreadable() or ("", hint)
        return "same_ids_lost", f"The same samples are missing in every epoch. {told}"

    def _unreadable(self) -> Reason | None:
        epoch = self._epoch
        if 2 * (epoch.stand_ins + epoch.nones) < epoch.missing:
            return None
        gave = f"another sample in place of {epoch.stand_ins:,}" if epoch.stand_ins else f"None for {epoch.nones:,}"
        return (
            "unreadable",
            f"The data set gave {gave} of them, as it may for a file that it cannot read: mend those, or leave them "
            "out of its list",
        )

    def _no_cause_for_repeats(self) -> Reason:
        if not self._epoch.tally:
            return UNKNOWN, "The cause is unknown. Check --samples, and that each rank and worker reads its own part"
        return (
            UNKNOWN,
            "The cause is unknown. If you mean it, say feedbench.declare(loader, "
            f"max_duplicates={self._epoch.duplicates})",
        )

    def _no_cause_for_losses(self) -> Reason:
        return UNKNOWN, (
            "The cause is unknown. Look for shards that no reader gets, a limit on the steps, or errors that are "
            "skipped; and check --samples"
        )
