"""The answer on layouts: its table, its words and its JSON."""

import shlex
from collections.abc import Callable, Iterator
from typing import Any

from feedbench.analysis.report.advice import Advice, data_in_words
from feedbench.analysis.stats.cells import CellResult
from feedbench.analysis.stats.layouts import WORTH_A_LOSS, Entry, LayoutContest
from feedbench.analysis.stats.parts import unlike_the_whole
from feedbench.analysis.text import count, duration, fidelity_in_words, size

Label = Callable[[CellResult], str]
_WORTH_TELLING = 1.1


def subject_of(contest: LayoutContest) -> str:
    cell = contest.base.best.cell
    return f"Layouts of {data_in_words(cell)}, {count(cell.ranks, 'rank')}"


def _speed(contest: LayoutContest, entry: Entry) -> str:
    return f"{entry.best.rate * entry.worth:,.0f} {'samples' if contest.base.worth == 1 else 'real tokens'}/s"


def _epochs(number: float) -> str:
    return "<0.1" if number < 0.1 else f"{number:,.{int(number < 10)}f}"


def rows(contest: LayoutContest, label: Label) -> list[dict[str, str]]:
    """Each layout's row, by the table's headings."""
    return [
        {
            "layout": entry.name + ("*" if entry is contest.chosen else ""),
            "loader": label(entry.best).partition(" ")[0],
            "samples/s" if contest.base.worth == 1 else "tokens/s": f"{entry.best.rate * entry.worth:,.0f}",
            "gain": f"{entry.ratio:.2f}x",
            "KB each": f"{entry.bytes_per_sample / 1000:,.1f}",
            "fidelity": f"{entry.info.loss.psnr_db:.1f} dB" if entry.info.loss else "exact",
            "cache": entry.best.typical.cache or "-",
            "prepare": duration(entry.prepare_seconds) if entry.prepare_seconds else "-",
            "payback": _epochs(entry.payback_epochs) if entry.payback_epochs else "-",
        }
        for entry in sorted(contest.entries, key=lambda entry: -entry.ratio)
    ]


def as_json(contest: LayoutContest) -> list[dict[str, Any]]:
    return [
        {
            "dataset": entry.name,
            "base": contest.base.name,
            "cell": entry.best.cell.name,
            **entry.best.cell.model_dump(include={"loader", "storage", "ranks"}),
            **entry.info.layout.model_dump(),
            **{name: entry.best.figures[name] for name in ("samples_per_sec", "tokens_per_sec")},
            "gain": entry.ratio,
            "bytes_per_sample": entry.bytes_per_sample,
            "full_samples": entry.full_samples,
            "exact": not entry.info.loss,
            "psnr_db": entry.info.loss and entry.info.loss.psnr_db,
            "cache": entry.best.typical.cache,
            "prepare_seconds": entry.prepare_seconds,
            "payback_epochs": entry.payback_epochs,
            "prepare_command": prepare_command(entry),
            "recommended": entry is contest.chosen,
            "best_exact": entry is contest.best_exact,
        }
        for entry in contest.entries
    ]


def prepare_command(entry: Entry) -> str | None:
    return entry.info.prepare_command and f"{entry.info.prepare_command} --formats {shlex.quote(entry.format)}"


def advice(contest: LayoutContest, label: Label) -> Advice:
    chosen, text = contest.chosen, " ".join(f"{sentence}." for sentence in _sentences(contest, label))
    return Advice(
        subject_of(contest),
        chosen.best.cell.loader,
        chosen.best.cell.name,
        text,
        sure=contest.sure and not _doubt(contest),
        dataset=chosen.name,
        prepare_command=prepare_command(chosen),
    )


def _doubt(contest: LayoutContest) -> str | None:
    """Where a part stands badly for the whole."""
    for entry in (contest.base, contest.chosen, *contest.entries):
        if reason := unlike_the_whole(entry.info, entry.best):
            return f"The gains may be far off at the full size, since {entry.name} is only a part, and {reason}"
    return None


def _sentences(contest: LayoutContest, label: Label) -> Iterator[str]:
    chosen, base, exact, lossy = contest.chosen, contest.base, contest.best_exact, contest.best_lossy

    def described(entry: Entry) -> str:
        against = "" if entry is base else f", {entry.ratio:.2f}x {base.name}"
        return f"{_speed(contest, entry)} with {label(entry.best)}{against}"

    doubt = _doubt(contest)
    for_now = "" if contest.sure and not doubt else " for now"
    yield (
        f"{'Keep' if chosen is base else 'Use'} {chosen.name}{for_now}, which is "
        f"{fidelity_in_words(chosen.info.loss)}: {described(chosen)}"
    )
    if doubt:
        yield doubt
    elif not contest.sure:
        yield "It takes more repeats to be sure of that"
    if chosen.info.loss:
        yield "The model would see other pixels, so check its accuracy"
        yield f"The best exact layout is {exact.name}: {described(exact)}" if exact else "No exact layout was measured"
    elif lossy and lossy.ratio > _WORTH_TELLING * chosen.ratio:
        yield (
            f"{lossy.name} is {lossy.ratio / chosen.ratio:.2f}x as fast, but {fidelity_in_words(lossy.info.loss)}, and "
            f"a loss is recommended only from {WORTH_A_LOSS}x"
        )
    if chosen is base:
        return
    if contest.by_tokens and chosen.info.modality == "tokens":
        yield (
            "Its tokens are the same, but its batches are not: documents are joined end to end, where text is padded "
            "and cut"
        )
    is_a_part = chosen.info.is_part_of_unknown or (chosen.info.sample_of and base.info.is_part_of_unknown)
    extent = "For the part that --limit took of an input of unknown size" if is_a_part else "In full"
    cost = f"{extent}, {chosen.name} takes {size(chosen.bytes_per_sample * chosen.full_samples)} as {chosen.format}"
    if chosen.prepare_seconds:
        cost += f", and about {duration(chosen.prepare_seconds)} to prepare"
    yield cost + (f", which {_epochs(chosen.payback_epochs)} epochs pay back" if chosen.payback_epochs else "")
    if chosen.info.samples < chosen.full_samples:
        cache = chosen.best.typical.cache
        yield (
            f"It was measured on {chosen.info.samples:,} of about {chosen.full_samples:,} samples"
            + (f", with a {cache} cache" if cache else "")
        )
