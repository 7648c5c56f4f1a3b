"""A job's --input: the first look at the shards, and what is said of them."""

import math
import shlex
from dataclasses import dataclass
from typing import Any

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.in_place import InPlace
from feedbench.actors.contracts.job import Command, Job, label_of
from feedbench.actors.contracts.secrets import redact
from feedbench.actors.contracts.trial import Cell
from feedbench.actors.loaders import BUILT_IN
from feedbench.actors.modalities.chat import Chat
from feedbench.analysis.text import count, listed, size
from feedbench.orchestrator.config.paths import lasting
from feedbench.orchestrator.prepare.labels import merged_splits

_NAMES = {"webdataset": "WebDataset", "mds": "MDS", "litdata": "LitData", "parquet": "Parquet", "arrow": "Arrow"}
_USUAL_RANKS = (2, 4, 8, 16, 32, 64)
_FAIR_SAMPLE_BYTES = 1 << 30


def look(job: Job, command: Command) -> InPlace | None:
    if not job.input:
        return None
    from feedbench.actors.in_place.opening import keep_tokenizer, shards_in_place, with_tokenizer

    output_dir = lasting(job.output_dir)
    for folder in map(storage.absolute, job.input):
        if f"{output_dir}/".startswith(f"{folder}/"):
            raise UsageError(f"the results would be written inside {folder}. Give an --output-dir outside it.")
    job = job.for_command(command)
    data = shards_in_place(
        job.input or [],
        modality=job.modality or next(iter(job.dataset or ()), None),
        text_field=job.text_field,
        label_field=job.label_field,
        image_field=job.image_field,
        seq_len=job.seq_len if job.given("seq_len") else None,
        reads_all_columns=bool(job.transform),
        must_count=bool(job.epochs and not job.max_batches and not job.dry_run),
    )
    has_users = any(label_of(each) not in BUILT_IN for each in job.loader or ())
    tokenises = (command != "audit" or has_users) and not job.transform and not job.dry_run
    if "text" in data.fields and (tokenises or (job.tokenizer and not job.dry_run)):
        return with_tokenizer(data, keep_tokenizer(job.tokenizer, f"{output_dir}/tokenizers"))
    return data


def loaders_for(data: InPlace) -> list[str]:
    return [name for name, spec in BUILT_IN.items() if data.format in spec.formats and not spec.prepared_only]


@dataclass(frozen=True)
class Sharding:
    """How a stock loader that deals out whole shards would fare, at this batch size and so many workers."""

    batch_size: int
    num_workers: int
    most_readers: int  # ranks x workers
    uneven_ranks: list[int] | None  # that would get unequal numbers of batches. None where the shards are not counted
    even_ranks: list[int] | None
    rereading_ranks: list[int]  # at which each would read all the shards


def sharding_of(data: InPlace, cells: list[Cell]) -> Sharding | None:
    """None for a library that splits by samples."""
    if data.format in ("mds", "litdata"):
        return None
    shards, batch_size, workers = data.manifest.shard_samples, cells[0].batch_size, cells[-1].num_workers
    readers = max(workers, 1)

    def is_even(ranks: int) -> bool:
        mine = (shards[rank::ranks] for rank in range(ranks))
        return len({sum(math.ceil(sum(own[w::readers]) / batch_size) for w in range(readers)) for own in mine}) == 1

    counts = sorted({*_USUAL_RANKS, *(cell.ranks for cell in cells)} - {1})
    rereading = [ranks for ranks in counts if len(shards) % ranks and data.format != "webdataset"]
    dealt = [ranks for ranks in counts if ranks not in rereading]
    even = list(filter(is_even, dealt)) if data.counted else None
    uneven = None if even is None else [ranks for ranks in dealt if ranks not in even]
    return Sharding(batch_size, workers, len(shards), uneven, even, rereading)


def _of_sharding(data: InPlace, sharding: Sharding | None) -> str:
    if not sharding:
        library = "Streaming" if data.format == "mds" else "LitData"
        return f"{library} splits by samples, so these shards allow any number of ranks and workers."
    library = "WebDataset" if data.format == "webdataset" else "streaming Hugging Face data set"
    text = (
        f"A stock {library} deals out whole shards, so some readers idle once ranks x workers exceed "
        f"{sharding.most_readers:,}."
    )
    if sharding.uneven_ranks is None:
        text += " Whether its ranks would get equal numbers of batches takes a count, which `feedbench audit` makes."
    elif sharding.uneven_ranks:
        text += (
            f" At batch {sharding.batch_size} with {count(sharding.num_workers, 'worker')}, "
            f"{listed(sharding.uneven_ranks, 12)} ranks would get unequal numbers of batches, which hangs DDP"
        )
        text += f"; {listed(sharding.even_ranks, 12)} would not, in stored order." if sharding.even_ranks else "."
    elif sharding.even_ranks:
        text += f" In stored order, {listed(sharding.even_ranks, 12)} ranks would get equal numbers of batches."
    if sharding.rereading_ranks:
        text += f" With {listed(sharding.rereading_ranks, 12)} ranks, each would read every shard and keep a share."
    return f"{text} The built-in loaders cut shards by samples, and so avoid this."


def fair_sample_command(data: InPlace, job: Job) -> str:
    manifest = data.manifest
    limit = max(manifest.samples * _FAIR_SAMPLE_BYTES // max(data.bytes_of(data.format), 1), 1)
    words: list[Any] = [
        "feedbench",
        "prepare",
        "--input",
        *map(redact, job.input or ()),
        "--modality",
        manifest.modality,
    ]
    for field, path in data.fields.items() if not data.block_size else ():
        words += f"--{'text' if field == 'tokens' else field}-field", path
    words += ["--label-field", "none"] if "label" in manifest.kind.fields and "label" not in data.fields else []
    words += (
        ["--seq-len", length]
        if (length := manifest.seq_len or ("tokens" in data.fields and job.given("seq_len") and job.seq_len))
        else []
    )
    words += ["--tokenizer", job.tokenizer] if job.tokenizer else []
    return shlex.join(map(str, [*words, "--limit", min(int(float(f"{limit:.1g}")), manifest.samples), "--shuffle"]))


def notes_on(data: InPlace, job: Job, sharding: Sharding | None) -> list[str]:
    manifest, shards = data.manifest, data.manifest.shard_samples
    about = "" if data.counted else "about "
    each = f"{min(shards):,}" + (f" to {max(shards):,}" if max(shards) > min(shards) else "")
    fields = [f"the {field} in {path!r}" for field, path in data.fields.items()]
    fields += ["no labels"] if "label" in manifest.kind.fields and "label" not in data.fields else []
    if "tokens" in data.fields:
        fields = [] if data.block_size else fields
        fields.append(
            f"{manifest.seq_len:,} to a sample"
            if manifest.seq_len
            else f"cut or padded to {data.padded_to or job.seq_len:,}"
        )
    notes = [
        f"{data.folder} is read in place: {count(len(shards), f'{_NAMES[data.format]} shard')} of {about}{each} "
        "samples, "
        f"{about}{manifest.samples:,} in all ({size(data.bytes_of(data.format))}). They are taken for "
        f"{manifest.modality}, with {', '.join(fields)}. See --modality and the field flags.",
        *filter(None, [merged_splits(data.shards(data.format))]),
    ]
    if unread := [repr(name) for name in data.stored_columns if name not in (data.columns or data.stored_columns)]:
        notes[0] += f" Not used: {listed(unread, 12)}." if data.format != "webdataset" and not data.block_size else ""
    if not data.counted:
        notes.append("The samples were not counted, so an epoch's length is estimated from the shards' sizes.")
    if data.has_class_names:
        notes.append(
            "The labels are names, so here each stands for a large number. To train, list the `classes` in the script."
        )
    if manifest.chat_rendering:
        notes.append(f"The conversations are {Chat(data.chat_template).in_words}.")
    notes.append(_of_sharding(data, sharding))
    needs = (
        " Add the --tokenizer that made the tokens, if it is not GPT-2's."
        if "tokens" in data.fields and not job.tokenizer
        else ""
    )
    return [
        *notes,
        f"To compare formats on a fair sample: `{fair_sample_command(data, job)}`, then `feedbench run`.{needs}",
    ]
