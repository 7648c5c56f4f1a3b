"""Does a restored loader go on as the unbroken one did?"""

from collections.abc import Callable, Iterator

import numpy as np

from feedbench.actors.contracts.observed import Delivered, Restore
from feedbench.analysis.audit import fields
from feedbench.analysis.audit.delivery import Delivery
from feedbench.analysis.audit.findings import UNKNOWN, Finding, Severity
from feedbench.analysis.text import count, listed

_WHERE = {
    "first": "Restored from a third of the way into epoch {}",
    "further": "Restored from two thirds of the way into epoch {}",
    "second": "Restored a second time in epoch {}",
    "last_batch": "Restored from just after epoch 0's last batch",
    "after_end": "Restored from after epoch 0's end",
}
_IN_AN_EPOCH = ("first", "further", "second")
_ON_ANOTHER_SHAPE = "Save the numbers of workers and ranks, and refuse others, or make the place independent of them"
Problem = tuple[Severity, str, str]  # with the cause, and what to say


def key_reader(delivery: Delivery) -> Callable[[Delivered], np.ndarray] | None:
    """What tells the samples apart in all of the check's passes."""
    assert delivery.resume
    unbroken = delivery.resume.unbroken or delivery.epochs[:1]
    passes = [rank for epoch in unbroken for rank in epoch]
    passes += [
        each for restore in delivery.resume.restores for group in (restore.before, *restore.passes) for each in group
    ]
    if (basis := delivery.identity.basis) in ("ids", "indices") and (
        all(getattr(each, basis) is not None for each in passes if each.samples)
    ):
        kind = np.result_type(*(getattr(each, basis) for each in passes if each.samples))
        return lambda each: getattr(each, basis).astype(kind) if each.samples else np.empty(0, kind)
    ranks, audited = len(delivery.ranks), delivery.every[: 2 * len(delivery.ranks)]
    tables = fields.fingerprints_of([*audited, *passes])
    if len(delivery.epochs) < 2 or not fields.are_whole([*audited, *passes], tables):
        return None
    stable = fields.stable_names(
        [tables[:ranks], tables[ranks : 2 * ranks]], delivery.samples if delivery.has_two_whole_epochs else None
    )
    if not (names := fields.identifying_names(stable, tables[:ranks])):
        return None
    keys = {id(each): fields.combined(table, names) for each, table in zip(passes, tables[len(audited) :], strict=True)}
    return lambda each: keys[id(each)]


class Judge:
    def __init__(self, delivery: Delivery, keys_of: Callable[[Delivered], np.ndarray] | None) -> None:
        """Without `keys_of` it goes by counts alone."""
        assert delivery.resume
        self._delivery, self._has_keys = delivery, bool(keys_of)
        self._keys_of = keys_of or (lambda each: np.zeros(each.samples, np.uint64))
        self._unbroken: list[list[Delivered]] = delivery.resume.unbroken or [list(delivery.epochs[0])]
        self._has_a_control = bool(delivery.resume.unbroken)  # which records of version 1 lack
        self._only_counts = delivery.replaces or bool(delivery.declared.mixture) or not keys_of

    def _keys(self, passes: list[Delivered]) -> np.ndarray:
        return np.concatenate(list(map(self._keys_of, passes)))

    def _is(self, passes: list[Delivered], epoch: int, from_the_start: bool) -> bool:
        """Whether each rank's samples are the first, or the last, that the unbroken epoch brought it."""
        if not self._has_keys or len(passes) != len(self._unbroken[epoch]) or not any(each.samples for each in passes):
            return False
        pairs = ((self._keys_of(a), self._keys_of(b)) for a, b in zip(passes, self._unbroken[epoch], strict=True))
        return all(
            np.array_equal(a[: len(b)], b[: len(a)] if from_the_start else b[len(b) - len(a) :]) for a, b in pairs
        )

    def starts_over(self, restore: Restore) -> bool:
        return bool(restore.passes) and self._is(restore.passes[0], restore.epoch, from_the_start=True)

    def problem(self, restore: Restore) -> Problem | None:
        if restore.error:
            is_refusal = restore.shape and not restore.error.startswith("stalled")
            return None if is_refusal else ("fail", "restore_fails", f"it failed: {restore.error}")
        if restore.stop in ("last_batch", "after_end"):
            following = next((each for each in restore.passes if any(rank.samples for rank in each)), restore.passes[0])
            return self._next_epoch(following)
        found = self._rest(restore, restore.epoch)
        if len(restore.passes) > 1 and not (found and found[0] == "fail"):
            return self._next_epoch(restore.passes[1]) or found
        return found

    def _next_epoch(self, passes: list[Delivered]) -> Problem | None:
        came, expected = self._keys(passes), self._keys(self._unbroken[1])
        leeway = self._leeway(passes) if len(expected) != len(self._keys(self._unbroken[0])) else 0
        if len(came) < len(expected) - leeway:
            return (
                "fail",
                "next_epoch_short",
                (
                    f"the next epoch brought {count(len(came), 'sample')} where an unbroken one brought "
                    f"{len(expected):,}. The restored place must apply to its own epoch only: clear it when that ends"
                ),
            )
        if self._is(passes, 0, from_the_start=True) and not self._is(passes, 1, from_the_start=True):
            return (
                "fail",
                "epoch_repeated",
                (
                    "the next pass was epoch 0 over again, in the same order. The state must tell an epoch's end "
                    "from its beginning, and hold the epoch or the generator that shuffles"
                ),
            )
        if not self._only_counts and fields.distinct(came) < fields.distinct(expected) - self._leeway(passes):
            return (
                "fail",
                UNKNOWN,
                f"the next epoch brought {fields.distinct(came):,} different samples, and an unbroken one "
                f"{fields.distinct(expected):,}",
            )
        return None

    def _leeway(self, passes: list[Delivered]) -> int:
        """What padding and dropping can come to."""
        return max(self._delivery.workers, 1) * sum(int(each.sizes.max(initial=0)) for each in passes)

    def _rest(self, restore: Restore, epoch: int) -> Problem | None:
        after, before, unbroken = restore.passes[0], self._keys(restore.before), self._keys(self._unbroken[epoch])
        came = self._keys(after)
        both = np.concatenate([before, came])
        if len(both) == len(unbroken) and self._is(after, epoch, from_the_start=False):
            return None
        repeated = len(both) - fields.distinct(both) - (len(unbroken) - fields.distinct(unbroken))
        skipped = fields.distinct(unbroken) - fields.distinct(both)
        starts_over = self._is(after, epoch, from_the_start=True)
        if self._only_counts and not starts_over:
            repeated, skipped = len(both) - len(unbroken), len(unbroken) - len(both)
        if any(each.stopped != "drained" for each in (*after, *self._unbroken[epoch])):
            skipped = self._skipped_in_a_cut_epoch(restore, both)
        leeway = self._leeway(after) if restore.shape and len(unbroken) != self._delivery.samples else 0
        problems = []
        if repeated > max(leeway, len(after) - 1 if restore.shape else 0):
            problems.append(f"{count(repeated, 'sample')} came again{self._examples(np.intersect1d(before, came))}")
        if skipped > max(leeway, len(after) - 1 if restore.shape else 0):
            problems.append(f"{count(skipped, 'sample')} never came{self._examples(np.setdiff1d(unbroken, both))}")
        if not problems:
            if restore.shape or not (self._has_a_control and self._has_keys):
                return None
            return (
                "warn",
                "order_differs",
                (
                    "it brought the right number of samples, but not in the unbroken run's order, so training would "
                    "not repeat exactly. Save all that the order depends on, such as generators and whose turn it is"
                ),
            )
        said = (
            f"the epoch brought {len(before):,} + {len(came):,} samples where an unbroken one brought {len(unbroken):,}"
        )
        cause, told = self._cause(restore, epoch, starts_over, len(both) - len(unbroken), repeated)
        return "fail", cause, f"{said}: {' and '.join(problems)}. {told}"

    def _skipped_in_a_cut_epoch(self, restore: Restore, both: np.ndarray) -> int:
        """Of those that the unbroken run brought next. Later ones may only have been put off."""
        if restore.shape or self._only_counts or not self._has_a_control:
            return 0
        done = sum(each.samples for each in restore.before) // len(self._unbroken[0])
        soon = [keys[done : (done + len(keys)) // 2] for keys in map(self._keys_of, self._unbroken[0])]
        return len(np.setdiff1d(np.concatenate(soon), both))

    def _cause(self, restore: Restore, epoch: int, starts_over: bool, surplus: int, repeated: int) -> tuple[str, str]:
        after = restore.passes[0]
        if restore.shape:
            return "shape_changed", f"It took the state without complaint. {_ON_ANOTHER_SHAPE}"
        is_epoch_0s = self._is(after, 0, from_the_start=False) and not self._is(after, epoch, from_the_start=False)
        if is_epoch_0s and restore.stop != "second":
            return "epoch_not_saved", "It went on in epoch 0's order. Keep the epoch in the state, and shuffle by it"
        is_whole = len(self._keys(after)) == len(self._keys(self._unbroken[epoch]))
        if (starts_over or is_whole) and restore.stop != "second":
            return "place_not_saved", "It began the epoch anew. The state must hold the place in the epoch"
        if restore.stop == "second" and self._has_a_control:
            kept = (
                "count from the epoch's start, and not from the restore"
                if surplus
                else "keep the restored epoch and seed"
            )
            return (
                "second_restore",
                f"The unbroken run's state is right there, so a restored loader saves a wrong one. It must {kept}",
            )
        if surplus < 0 and repeated < -surplus:  # a buffer that is filled anew may bring a few again
            return "state_ahead", (
                "The state runs ahead of what was handed over. Count batches as the loop takes them, and save what a "
                "shuffle buffer or a prefetch queue holds"
            )
        if not surplus:
            return (
                "order_not_saved",
                "It went on at the right place, in another order. Keep the seed and the epoch in the state",
            )
        if self._is(after, epoch, from_the_start=False):
            return "state_behind", "The state lags behind what was handed over. Count each batch before it is yielded"
        return UNKNOWN, "The cause is unknown"

    def _examples(self, keys: np.ndarray) -> str:
        basis = self._delivery.identity.basis
        if keys.dtype == np.uint64 or not len(keys):
            return ""
        return (
            f" ({basis} "
            f"{listed(key.decode(errors='replace') if isinstance(key, bytes) else key for key in keys[:6].tolist())})"
        )


def resume_mismatch(delivery: Delivery) -> Iterator[Finding]:
    resume, keys_of = delivery.resume, key_reader(delivery)
    assert resume
    if resume.error:
        yield Finding("resume_mismatch", "fail", f"{resume.error}.", "save_fails")
    judge = Judge(delivery, keys_of)
    restores = sorted(
        resume.restores, key=lambda each: (each.stop not in _IN_AN_EPOCH, each.epoch, each.stop == "second")
    )
    was_told = any(each.was_told for each in restores)
    for restore in restores:
        if restore.stop == "told_afterwards":
            if keys_of and judge.starts_over(restore) and not judge.starts_over(resume.restores[0]):
                delivery.notes.append(
                    "The restore keeps its place only because feedbench did not call set_epoch() after "
                    "load_state_dict(): with that call the epoch began anew. Your loop must leave it out for the "
                    "restored epoch."
                )
            continue
        if not (problem := judge.problem(restore)):
            continue
        if was_told and restore.epoch and not restore.was_told:
            if problem != next(judge.problem(each) for each in restores if each.was_told):
                owner = delivery.ranks[0].help.set_epoch_on if delivery.ranks[0].help else None
                delivery.notes.append(
                    "A restore in a later epoch goes on in that epoch only because feedbench first called "
                    f"set_epoch() on the {owner or 'sampler or data set'}. Your checkpoint must hold the epoch, and "
                    "your loop must do the same."
                )
            continue
        where = f"Restored with {restore.shape}" if restore.shape else _WHERE[restore.stop].format(restore.epoch)
        yield Finding("resume_mismatch", problem[0], f"{where}, {problem[2]}.", problem[1])
