"""From what the user named to a data set that the loaders can read."""

import hashlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.in_place import InPlace
from feedbench.actors.contracts.manifest import Manifest
from feedbench.actors.in_place.counting import samples_by_shard
from feedbench.actors.in_place.finding import Found, find
from feedbench.actors.in_place.first_look import Look, first_look
from feedbench.actors.modalities.chat import Chat
from feedbench.actors.modalities.values import is_chat, token_type_of
from feedbench.actors.prepare.sources import lit
from feedbench.actors.prepare.tokenizer import DEFAULT_TOKENIZER, save_tokenizer, settle_tokenizer

_BLOCK_SIZE = 1024  # to cut LitData's bare tokens into, where no other is asked for


def shards_in_place(
    inputs: str | os.PathLike[str] | Sequence[str],
    *,
    modality: str | None = None,
    text_field: str | None = None,
    label_field: str | None = None,
    image_field: str | None = None,
    seq_len: int | None = None,
    tokenizer: str | None = None,
    classes: Sequence[str] | None = None,
    reads_all_columns: bool = False,
    must_count: bool = True,
) -> InPlace:
    """As --input reads them. `tokenizer` is a folder that `keep_tokenizer` made, as a run does beside its results."""
    names = [os.fspath(inputs)] if isinstance(inputs, str | os.PathLike) else list(inputs)
    look = first_look(found := find(names), modality, text_field, label_field, image_field)
    block_size = seq_len or _BLOCK_SIZE
    has_blocks = bool(found.format == "litdata" and found.index and lit.has_blocks(found.index))
    samples, counted = samples_by_shard(found, block_size, must_count)
    shards = [(file, count) for file, count in zip(found.files, samples, strict=True) if count or found.index]
    token_type, length = _tokens_in(look, seq_len)
    if not sum(samples):
        raise UsageError(f"the shards in {found.folder} hold no sample{' of --seq-len tokens' * has_blocks}.")
    manifest = Manifest(
        modality=look.modality,
        fingerprint=hashlib.sha256(ascii((found.files, look.fields)).encode()).hexdigest(),
        inputs=names,
        settings={},
        built_in_sample=False,
        shard_samples=[count for _, count in shards],
        files={found.format + file.path.removeprefix(found.folder): file.size for file, _ in shards},
        seq_len=block_size if has_blocks else None if look.mask_field else length,
        classes=list(classes) if classes else None,
    )
    data = InPlace(
        folder=found.folder,
        manifest=manifest,
        format=found.format,
        fields={"tokens": "0"} if has_blocks else look.fields,
        counted=counted,
        compressed=_is_compressed(found),
        reads_all_columns=reads_all_columns,
        token_type=token_type,
        block_size=block_size if has_blocks else None,
        has_chat=any(map(is_chat, look.examples.get("text", ()))),
        mask_field=look.mask_field,
        padded_to=length if look.mask_field else None,
        has_class_names=any(
            isinstance(each, str | bytes) and not each.strip().isdigit() for each in look.examples.get("label", ())
        ),
        stored_columns=look.columns,
    )
    return with_tokenizer(data, tokenizer) if tokenizer else data


def _tokens_in(look: Look, seq_len: int | None) -> tuple[str | None, int | None]:
    """Their type, and the length that all have, if they are to be taken as they are."""
    if not (rows := look.examples.get("tokens")):
        return None, None
    kind = token_type_of(b"".join(rows)) if isinstance(rows[0], bytes) else np.asarray(max(rows, key=len)).dtype.name
    lengths = {len(row) // (np.dtype(kind).itemsize if isinstance(row, bytes) else 1) for row in rows}
    return kind, lengths.pop() if len(lengths) == 1 and not seq_len else None


def _is_compressed(found: Found) -> bool:
    index: dict[str, Any] = found.index or {}
    return any(shard["zip_data"] for shard in index.get("shards", ())) or bool(
        index.get("config", {}).get("compression")
    )


def keep_tokenizer(name: str | None, parent: str) -> str:
    """Saves it in a folder below `parent`, where every node can read it, and returns that."""
    with storage.scratch_folder() as scratch:
        save_tokenizer(name or DEFAULT_TOKENIZER, scratch)
        settle_tokenizer(name or DEFAULT_TOKENIZER, scratch)
        files = {path.name: path.read_bytes() for path in sorted(scratch.iterdir()) if path.is_file()}
    folder = f"{parent}/{hashlib.sha256(b''.join(files.values())).hexdigest()[:16]}"
    for file, content in files.items():
        if not storage.exists(f"{folder}/{file}"):
            storage.write(f"{folder}/{file}", content)
    return folder


def with_tokenizer(data: InPlace, folder: str) -> InPlace:
    files = {name: storage.read(f"{folder}/{name}") for name in storage.children(folder)}
    with storage.scratch_folder() as scratch:
        for name, content in files.items():
            (scratch / name).write_bytes(content)
        info = settle_tokenizer(folder, scratch)
    chat = Chat.of(files)
    rendering = ("template" if chat.template else "plain") if data.has_chat else None
    return data.model_copy(
        update={
            "manifest": data.manifest.model_copy(update={"tokenizer": info, "chat_rendering": rendering}),
            "tokenizer_folder": folder,
            "chat_template": chat.template,
            "special_tokens": chat.special_tokens,
        }
    )
