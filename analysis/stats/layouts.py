"""The layouts of one source side by side, each by its best cell, and which of them to use."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from feedbench.actors.contracts.record import DatasetInfo, RunRecord
from feedbench.analysis.stats.cells import CellResult
from feedbench.analysis.stats.choice import AS_FAST, Contest, best_on_the_shared_work
from feedbench.analysis.stats.posterior import posterior
from feedbench.analysis.stats.tokens import tokens_in_a_sample

WORTH_A_LOSS = 2  # times as fast as the best exact layout


@dataclass
class Entry:
    name: str
    info: DatasetInfo
    best: CellResult
    worth: float = 1  # of a sample: its real tokens, where text meets packed tokens
    ratio: float = 1  # to the base, round for round
    payback_epochs: float | None = None

    @property
    def full_samples(self) -> int:
        return self.info.full_samples or self.info.samples

    @property
    def format(self) -> str:
        work = self.best.typical.work
        return next(iter(work.formats if work else ()), None) or next(iter(self.info.bytes_by_format))

    @property
    def bytes_per_sample(self) -> float:
        return self.info.bytes_by_format[self.format] / self.info.samples

    @property
    def prepare_seconds(self) -> float | None:
        """At its full size, in that format alone."""
        seconds = self.info.prepare_seconds.get(self.format)
        return seconds and seconds * self.full_samples / self.info.samples


@dataclass
class LayoutContest:
    entries: list[Entry]  # the base first: the one nearest to the source
    chosen: Entry
    best_exact: Entry | None
    best_lossy: Entry | None
    races: list[Contest] = field(default_factory=list)  # among the exact, and among the lossy
    sure: bool = False

    @property
    def base(self) -> Entry:
        return self.entries[0]

    @property
    def by_tokens(self) -> bool:
        return _mixes(self.entries)


def _mixes(entries: list[Entry]) -> bool:
    return len({entry.info.modality for entry in entries}) > 1


def _are_of_one_source(first: DatasetInfo, second: DatasetInfo) -> bool:
    is_the_same_input = (first.source or first.fingerprint) == (second.source or second.fingerprint)
    return is_the_same_input and (
        first.modality == second.modality or {first.modality, second.modality} == {"text", "tokens"}
    )


def why_not_compared(run: RunRecord, first: str, second: str) -> str | None:
    one, other = run.datasets[first], run.datasets[second]
    if not _are_of_one_source(one, other):
        if one.source and other.source:
            return "they were not prepared from the same files"
        return "feedbench 0.5 or earlier did not record the input. If it is the same, prepare again with --force"
    if one.tokenizer != other.tokenizer:
        return "their tokenizers differ"
    lengths = [each.seq_len or run.job.get("seq_len") for each in (one, other)]
    if lengths[0] != lengths[1] and (run.job["step"] != "none" or one.modality == other.modality):
        remedy = f". Give --seq-len {one.seq_len or other.seq_len}" if one.modality != other.modality else ""
        return f"their samples are of {lengths[0]} and {lengths[1]} tokens, so a step is not the same work{remedy}"
    return None


def families(run: RunRecord) -> list[list[str]]:
    """The names of the data sets that can be compared. Records that name no modality have none."""
    found: list[list[str]] = []
    for name, info in run.datasets.items():
        if info.modality:
            own = next((family for family in found if not why_not_compared(run, family[0], name)), None)
            if own is None:
                found.append([name])
            else:
                own.append(name)
    return found


def not_compared(run: RunRecord) -> list[str]:
    """Why, for those that a user would expect to be."""
    firsts = [family[0] for family in families(run)]
    return [
        f"{first} and {second} are not compared: {why_not_compared(run, first, second)}."
        for at, first in enumerate(firsts)
        for second in firsts[at + 1 :]
        if run.datasets[first].modality == run.datasets[second].modality
        or _are_of_one_source(run.datasets[first], run.datasets[second])
    ]


def layout_contests(run: RunRecord, contests: list[Contest]) -> list[LayoutContest]:
    """For each source, storage, number of ranks and kind of node. Only the built-in loaders' work is compared."""
    family_of = {name: family[0] for family in families(run) for name in family}
    groups: dict[object, list[Entry]] = defaultdict(list)
    for contest in contests:
        best = best_on_the_shared_work(contest)
        if best and contest.batch_size is None and (name := best.cell.dataset) in family_of:
            key = family_of[name], best.cell.storage, best.cell.ranks, best.typical.hardware
            groups[key].append(Entry(name, run.datasets[name], best))
    return [_judge(entries) for entries in groups.values() if len(entries) > 1]


def _distance_from_the_source(entry: Entry) -> tuple[object, ...]:
    info = entry.info
    return bool(info.sample_of), info.modality == "tokens", bool(info.loss), len(info.layout.flags)


def _judge(entries: list[Entry]) -> LayoutContest:
    entries.sort(key=_distance_from_the_source)
    if _mixes(entries) or any(entry.best.tokens_each for entry in entries):
        for entry in entries:
            entry.worth = tokens_in_a_sample(entry.best.figures) or 1
    belief = posterior([{t.repeat: t.rate * entry.worth for t in entry.best.trials if t.rate} for entry in entries])
    keys = [id(entry.best) for entry in entries]
    speeds, draws = dict(zip(keys, belief.means.tolist(), strict=True)), dict(zip(keys, belief.draws.T, strict=True))
    base = entries[0]
    for entry in entries[1:]:
        entry.ratio = math.exp(speeds[id(entry.best)] - speeds[id(base.best)])
        saved_seconds = base.full_samples / base.best.rate * (1 - 1 / entry.ratio)
        if entry.prepare_seconds and math.log(entry.ratio) > AS_FAST:
            entry.payback_epochs = entry.prepare_seconds / saved_seconds

    def race(rivals: list[Entry]) -> tuple[Entry | None, Contest]:
        """Of those that are as fast as any, the truest to the source, and then the one that is least work."""
        fastest_first = sorted(rivals, key=lambda entry: -entry.ratio)
        near = [entry for entry in rivals if math.log(fastest_first[0].ratio / entry.ratio) <= AS_FAST]
        best = max(near, key=lambda entry: entry.info.loss.psnr_db if entry.info.loss else 0, default=None)
        cells = [entry.best for entry in fastest_first]
        return best, Contest(cells, speeds, draws, floor=0, winner=best.best if best else None)

    exact, of_exact = race([entry for entry in entries if not entry.info.loss])
    lossy, of_lossy = race([entry for entry in entries if entry.info.loss])
    chosen = lossy if lossy and (not exact or lossy.ratio >= WORTH_A_LOSS * exact.ratio) else exact
    assert chosen
    is_sure = (of_lossy if chosen is lossy else of_exact).sure and len(chosen.best.rates) > 1
    return LayoutContest(entries, chosen, exact, lossy, [of_exact, of_lossy], is_sure)
