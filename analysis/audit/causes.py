"""An epoch's repeats and losses as findings: one for each cause."""

from collections.abc import Iterator

import numpy as np

from feedbench.analysis.audit.coverage import Coverage
from feedbench.analysis.audit.delivery import Delivery
from feedbench.analysis.audit.fields import distinct
from feedbench.analysis.audit.findings import UNKNOWN, Finding
from feedbench.analysis.audit.order import why_epochs_are_alike
from feedbench.analysis.audit.overlap import Alike
from feedbench.analysis.audit.reasons import BY_RANK, Reason, Reasons
from feedbench.analysis.text import count

_HARMLESS = ("padding", "drop_last")
_BY_WORKER = "Split the data set's __iter__ by torch.utils.data.get_worker_info()"
_ENDLESS = "The loader does not seem to end, so it was stopped. Give it an epoch's length, or use --max-batches"


class Causes:
    def __init__(self, delivery: Delivery, epoch: Coverage) -> None:
        self._delivery, self._epoch, self._workers = delivery, epoch, delivery.workers

    def findings(self) -> Iterator[Finding]:
        delivery, epoch, declared = self._delivery, self._epoch, self._delivery.declared
        again, lost, reasons = epoch.duplicates, epoch.missing, Reasons(delivery, epoch)
        is_padding = bool(again) and reasons.is_padding()
        if (not delivery.ids or (again and not is_padding)) and delivery.alike:
            yield self._alike(delivery.alike)
        elif again and any(rank.stopped == "endless" for rank in epoch.ranks):
            yield self._duplicates(("endless", _ENDLESS))
        elif declared.replacement or declared.mixture:
            yield from self._of_replacement() if declared.replacement else ()
        elif again and not is_padding and (shared := reasons.choice()):
            yield self._duplicates(shared, with_missing=True)
            yield from self._of_replacement() if shared[0] == "replacement" else ()
        elif lost and lost / 2 <= again <= 2 * lost and (replaced := reasons.same_lost() or reasons.unreadable()):
            yield self._missing(replaced, with_duplicates=True)
        else:
            if again:
                yield self._duplicates(
                    reasons.padding() if is_padding else reasons.stretch() or reasons.no_cause_for_repeats()
                )
            if lost:
                shown = (
                    reasons.by_its_settings()
                    or reasons.dropped()
                    or reasons.split_twice()
                    or reasons.same_lost()
                    or reasons.unreadable()
                )
                yield self._missing(shown or reasons.no_cause_for_losses())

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
                "They draw at random, so give each rank a seed of its own: seed + rank" if draws else BY_RANK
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

    def _of_replacement(self) -> Iterator[Finding]:
        """What is wrong even where replacement is meant."""
        delivery, epoch = self._delivery, self._epoch
        is_stream = not delivery.setup or delivery.setup.is_stream
        if is_stream and epoch.whole and self._workers > 1 and epoch.delivered == self._workers * (epoch.samples or 0):
            also = " and of ranks" if self._workers == len(epoch.ranks) else ""
            yield Finding(
                "len_mismatch",
                "warn",
                f"The epoch has {epoch.delivered:,} samples for a data set of {epoch.samples:,}, so it is too long by "
                f"the number of workers{also}, {self._workers}. A length that is set on the data set, as by "
                "with_epoch(), counts for each worker of each rank: divide it by ranks x workers.",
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
            and epoch.duplicates
            and not delivery.overlap.epochs_differ_by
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
