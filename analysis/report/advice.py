"""The answer, in words."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from feedbench.actors.contracts.imitation import Imitation
from feedbench.actors.contracts.modality import MODALITIES
from feedbench.actors.contracts.names import OWN_DATA
from feedbench.actors.contracts.record import RunRecord
from feedbench.actors.contracts.trial import Cell
from feedbench.analysis.report import commands
from feedbench.analysis.stats.cells import CellResult
from feedbench.analysis.stats.choice import CLOSE_ENOUGH, Contest, best_other_than_ours, saving
from feedbench.analysis.stats.diagnosis import FED_STALL_PCT
from feedbench.analysis.stats.gains import gains
from feedbench.analysis.stats.ranking import is_below, is_sound
from feedbench.analysis.text import count, duration, fidelity_in_words, listed

_WORTH_CONVERTING = 1.05
_MORE_REPEATS = (2, 3, 4, 6, 8, 12, 16, 32, 64)


@dataclass(frozen=True)
class Advice:
    subject: str
    loader: str | None
    cell: str | None
    text: str
    diagnosis: str | None = None
    script: str | None = None  # from `tune`
    sure: bool = False  # that no eligible rival is more than 5% faster
    overall: bool = True  # or else it is of one batch size among several
    audit_command: str | None = None  # where no whole epoch of it was audited
    gains: dict[str, float | None] | None = None  # over the user's own loader
    tune_command: str | None = None  # from `watch`
    lines: str | None = None  # to change in a script, from `tune --script`
    changes: list[dict[str, Any]] | None = None  # and each one's gain
    dataset: str | None = None  # in the answer on layouts
    prepare_command: str | None = None  # of a layout that `tune` tried on a sample


def data_in_words(cell: Cell) -> str:
    name = "own data" if cell.dataset == OWN_DATA else cell.dataset
    return f"{name} from {Imitation.of(cell.storage)}" if cell.storage else name


def subject_of(contest: Contest, with_hardware: bool) -> str:
    result, sizes = contest.cells[0], {each.cell.batch_size for each in contest.cells}
    parts = (
        data_in_words(result.cell),
        f"batch {result.cell.batch_size}" if len(sizes) == 1 else "any batch size",
        count(result.cell.ranks, "rank"),
        f"on {result.typical.hardware}" if with_hardware else "",
    )
    return ", ".join(filter(None, parts))


def _layout(result: CellResult) -> str:
    work = result.typical.work
    return f"{work.dtype} {' x '.join(map(str, work.shape))}".strip() if work and work.dtype else "no arrays"


class Answer:
    """The sentences on one contest. `left_out` are the cells that would be in it, had they run to their end."""

    def __init__(
        self,
        contest: Contest,
        left_out: list[CellResult],
        run: RunRecord,
        folder: str,
        label: Callable[[CellResult], str],
    ) -> None:
        self._contest, self._left_out, self._run, self._label = contest, left_out, run, label
        self.unmeasured = [each.cell.name for each in left_out if "missing" in each.marks]
        self.winner = None if self.unmeasured else contest.winner
        self.sure = bool(self.winner and contest.sure and not contest.lacks_equal_rivals)
        self.gains = gains(contest) if self.winner and contest.batch_size is None else None
        self.audit_command = None
        if self.winner and not self.winner.has_whole_epoch:
            self.audit_command = commands.audit_of(self.winner.cell, run.job, folder)

    def _named(self, result: CellResult) -> str:
        has_several = len({each.cell.batch_size for each in self._contest.cells}) > 1
        at = f" at batch {result.cell.batch_size}" if has_several else ""
        return f"{self._label(result)} with {count(result.cell.num_workers, 'worker')}{at}"

    def text(self) -> str:
        return " ".join(sentence if sentence.endswith("`") else f"{sentence}." for sentence in self._sentences())

    def _sentences(self) -> Iterator[str]:
        contest, winner = self._contest, self.winner
        if self.unmeasured:
            yield f"No recommendation yet: {listed(self.unmeasured, 3)} must be measured first"
            if fastest := max(contest.eligible, key=lambda each: each.speed, default=None):
                yield f"So far the fastest is {self._named(fastest)}: {fastest.speed_in_words}"
            return
        if not winner:
            yield (
                "Nothing can be recommended: no loader passed the audit and the shuffle floor, with a new order in "
                "each epoch"
            )
        else:
            yield from self._doubts(winner)
            yield self._use(winner)
            if (info := self._run.datasets.get(winner.cell.dataset)) and info.loss:
                yield f"The layout {winner.cell.dataset} is {fidelity_in_words(info.loss)}"
            yield from self._against_the_rest(winner)
            yield from self._switching(winner)
        yield from self._below_the_floor()
        if contest.batch_size is None:
            yield from self._not_eligible()
        if winner and winner.verdict == "unchecked":
            yield f"The delivery of {self._label(winner)} is unchecked, since {next(iter(winner.unmade.values()))}"
        if winner and self.audit_command and contest.batch_size is None:
            yield (
                f"No whole epoch of {self._label(winner)} was audited, so missing samples and uneven ranks are "
                f"unchecked. To check them: `{self.audit_command}`"
            )
        elif self.audit_command:
            yield "The winner has had no whole epoch's audit"

    def _doubts(self, winner: CellResult) -> Iterator[str]:
        contest = self._contest
        if contest.lacks_equal_rivals:
            theirs = contest.other_work[0]
            if self._run.job.get("transform") or (winner.typical.work and winner.typical.work.used_transform):
                yield (
                    f"This run cannot tell whether to switch: {self._label(winner)} delivers {_layout(winner)}, "
                    "and the "
                    f"built-in loaders {_layout(theirs)}, so their work differs and they are not ranked together"
                )
            else:
                yield (
                    f"This run cannot tell whether to switch: {self._label(winner)} does not use feedbench's "
                    "transform, and the built-in loaders did, so they are not ranked together"
                )
            yield (
                "Give --transform file.py:fn with all that your loader does to a sample, and they will do the same work"
            )
        if not contest.sure:
            rivals, beats = contest.risks(CLOSE_ENOUGH)
            rival = self._named(rivals[int(beats.sum(axis=0).argmax())])
            if len(winner.rates) < 2:
                yield f"This run cannot tell, from one repeat, whether {self._named(winner)} beats {rival}"
            else:
                yield f"This run cannot tell which is best: {rival} may be over 5% faster than {self._named(winner)}"
            yield self._what_would_settle_it(winner)

    def _what_would_settle_it(self, winner: CellResult) -> str:
        times = next(filter(self._contest.would_be_sure, _MORE_REPEATS), None)
        words = f"If the figures hold, {times} times the repeats would settle it"
        if len(winner.rates) < 2:
            times, words = 3, "It takes repeats to know the noise"
        elif not times:
            times, words = 8, "At this noise it takes many more repeats, or a quieter machine. To try"
        if repeats := self._run.job.get("repeats"):
            return f"{words}: --repeats {times * repeats}"
        if self._run.command == "tune":  # which begins anew
            return f"{words}: --time-budget {math.ceil(times * self._run.job['time_budget'] / 60)}m"
        spent = sum(trial.seconds + 0.5 for each in self._contest.cells for trial in each.trials)
        return f"{words}: --time-budget {math.ceil((times * spent + 30) / 60)}m --resume"

    def _use(self, winner: CellResult) -> str:
        text = f"Use {self._named(winner)}{'' if self.sure else ' for now'}: {winner.speed_in_words}"
        if winner.tokens_each:
            text += f" with {winner.figures['padding_pct']:.1f}% padding"
        if seconds := winner.figures["epoch_seconds"]:
            text += f", an epoch in {duration(seconds)}"
        diagnosis, busy = winner.diagnosis, winner.figures["accelerator_util_pct"]
        if diagnosis and diagnosis.bound_by == "contention" and diagnosis.speedup_without_stall:
            return f"{text}, at {1 / diagnosis.speedup_without_stall:.0%} of the step's own pace"
        if busy is not None:
            enough = "meets" if busy >= 100 - FED_STALL_PCT else "is below"
            text += f", with the device busy {int(busy)}% of the time, which {enough} MLPerf Storage's 90%"
        return text

    def _against_the_rest(self, winner: CellResult) -> Iterator[str]:
        contest = self._contest
        rivals = [each for each in contest.eligible if each is not winner]
        fastest, shows_most = contest.eligible[0], max(rivals, key=lambda each: each.speed, default=None)
        if fastest is not winner:
            text = f"Round for round it is within 3% of the fastest, {self._named(fastest)}"
            if (cost := saving(winner, fastest)) in ("cpu_seconds_per_sample", "memory_gb"):
                share = 1 - (winner.figures[str(cost)] or 0) / (fastest.figures[str(cost)] or 1)
                text += f", and takes {share:.0%} less {'memory' if cost == 'memory_gb' else 'CPU time'}"
            pads_less = (
                winner.tokens_each and (winner.figures["padding_pct"] or 0) < (fastest.figures["padding_pct"] or 0) - 1
            )
            yield text + (
                ", and pads less" if pads_less else ", and has fewer workers" if cost == "num_workers" else ""
            )
        elif shows_most and shows_most.speed > winner.speed:
            yield f"The median of {self._named(shows_most)} is higher, but round for round it is the slower"
        elif rivals:
            yield f"Round for round that is {contest.ratio(winner, rivals[0]):.2f}x the next, {self._named(rivals[0])}"
        if "unsettled" in winner.marks:
            yield "Its rate had not settled within its windows, so check it with --epochs 1"
        if winner.is_ours and (other := best_other_than_ours(contest)):
            yield f"The best other loader is {self._named(other)}: {other.speed_in_words}"
        if self._run.command == "tune":
            tried = len(contest.cells) + sum(each.trials != [] for each in self._left_out)
            space = [
                cell for cell in self._run.cells if (cell.data, cell.ranks) == (winner.cell.data, winner.cell.ranks)
            ]
            yield f"The search tried {tried} of {count(len(space), 'setting')}"
        works = {_layout(each) for each in contest.eligible if each.typical.work}
        if len(works) > 1 and not any(each.cell.is_built_in for each in contest.cells) and contest.batch_size is None:
            yield f"Their batches differ ({listed(sorted(works), 3)}), so check that they do the same work"

    def _switching(self, winner: CellResult) -> Iterator[str]:
        if not (found := self.gains):
            return
        total = self._contest.ratio(winner, found.users)
        so_far = "" if self.sure else "so far, and roughly, "
        if found.users is winner:
            yield "Keep your loader, and keep your files" + ("" if self.sure else " for now")
        elif found.same_format and found.settings and found.format:
            text = (
                f"On the same transform it is {so_far}{total:.2f}x {self._label(found.users)}: "
                f"{found.settings:.2f}x from the settings"
            )
            if found.same_format is not found.users and found.same_format is not winner:
                text += f" of {self._label(found.same_format)}"
            yield f"{text}, and {found.format:.2f}x from the format"
            if found.format < _WORTH_CONVERTING:
                plain = found.same_format.cell
                settings = listed(
                    f"{key}={value}" for key, value in {"num_workers": plain.num_workers, **plain.options}.items()
                )
                yield "So for speed, keep your files" + (
                    f", and give your loader {settings}" if plain.is_built_in else ""
                )
        else:
            yield f"On the same transform it is {so_far}{total:.2f}x {self._label(found.users)}"
            if (kind := MODALITIES.get(winner.typical.modality or "")) and "image" in kind.fields:
                yield "To see how much of that needs a new format, prepare with --formats files and add --loader torch"
        if found.transform:
            yield (
                "The transform is a matter apart: with feedbench's in place of yours the rate would be "
                f"{found.transform:.2f}x. "
                "Its output may differ from yours, and any loader can take it from feedbench.transforms"
            )

    def _below_the_floor(self) -> Iterator[str]:
        contest, least = self._contest, 1.03 * self.winner.speed if self.winner else 0
        barred = [r for r in contest.cells if is_sound(r.findings) and is_below(r.shuffle_score, contest.floor)]
        if (best := max(barred, key=lambda each: each.speed, default=None)) and best.speed > least:
            score = math.floor(100 * (best.shuffle_score or 0)) / 100
            yield (
                f"At {best.speed_in_words}, {self._named(best)} is {'faster' if self.winner else 'the fastest'}, "
                f"but its shuffle score of {score:.2f} is below the floor of {contest.floor:g}"
            )
            yield (
                "--stored-shuffled admits it, if your data is stored in random order, and so does "
                f"--min-shuffle-score {score:g}"
            )
            if self._run.command == "run":
                yield "With --resume, either takes the trials that are done"

    def _not_eligible(self) -> Iterator[str]:
        everyone = [*self._contest.cells, *self._contest.other_work, *self._left_out]
        faults: dict[str, Callable[[CellResult], bool]] = {
            "Crashed": lambda each: bool(each.error),
            "Failed the audit": lambda each: each.verdict == "fail",
            "The same order in each epoch": lambda each: each.verdict != "fail" and not is_sound(each.findings),
            "Not ranked, since it does other work": lambda each: (
                "other-work" in each.marks and not self._contest.lacks_equal_rivals
            ),
        }
        for fault, has_it in faults.items():
            if names := dict.fromkeys(self._label(each) for each in everyone if has_it(each)):
                yield f"{fault}: {listed(names)}"
