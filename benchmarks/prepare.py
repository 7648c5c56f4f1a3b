"""`prepare` against the libraries' own writers.

python -m benchmarks.prepare [text images tokens sources litdata memory]
"""

import json
import os
import shutil
import threading
import time
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
import orjson
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import feedbench
from benchmarks.common import jsonl, main, pictures, row, timed, tokenizer
from feedbench.actors.contracts.modality import FIELDS, MODALITIES
from feedbench.actors.contracts.names import SHARDED_FORMATS
from feedbench.actors.prepare.formats import lit
from feedbench.orchestrator.cluster import connection

THREE = ["parquet", "webdataset", "mds"]
OURS = ["webdataset", "mds", "arrow"]  # sources that are made by preparing


def _fresh(action, *arguments, **settings):
    shutil.rmtree("out", ignore_errors=True)
    os.sync()
    return timed(action, *arguments, **settings)


def _ours(**settings):
    """On a Ray that has just started, so the workers import our code on the clock. Ray's start stands apart."""
    start = time.perf_counter()
    with connection.connect():
        ray_seconds = time.perf_counter() - start
        return _fresh(feedbench.prepare, output_dir="out", tokenizer=tokenizer(), **settings), ray_seconds


def _libraries(samples, columns):
    """Each library's documented writer, one after another, uncompressed like ours."""
    import webdataset as wds
    from streaming import MDSWriter

    def write():
        Path("out").mkdir()
        rows, number = samples(), 0
        while batch := list(islice(rows, 5000)):
            pq.write_table(pa.Table.from_pylist(batch), f"out/{(number := number + 1)}.parquet", compression="none")
        with wds.ShardWriter("out/shard-%06d.tar", maxcount=5000, verbose=0) as tars:
            for sample in samples():
                tars.write(
                    {"__key__": f"{sample['id']:010d}"}
                    | {FIELDS[k].tar_member: v for k, v in sample.items() if k != "id"}
                )
        with MDSWriter(out="out/mds", columns=columns) as mds:
            for sample in samples():
                mds.write(sample)

    return _fresh(write)


def _compare(baseline, **settings):
    rounds = [(baseline(), *_ours(formats=THREE, **settings)) for _ in range(3)]
    theirs, ours, ray_seconds = map(median, zip(*rounds, strict=True))
    ratios = ", ".join(f"{a / b:.2f}" for a, b, _ in rounds)
    row(
        f"baseline {theirs:.1f} s",
        f"feedbench {ours:.1f} s",
        f"{theirs / ours:.2f}x ({ratios})",
        f"Ray's start {ray_seconds:.1f} s",
    )


def text():
    """1 GB of JSONL into three formats"""
    path = jsonl(1000)

    def samples():
        with path.open() as file:
            yield from ({"id": number, "text": json.loads(line)["text"]} for number, line in enumerate(file))

    def floor():
        Path("out").mkdir()
        with path.open("rb") as source, open("out/bytes", "wb", buffering=1 << 22) as target:
            for line in source:
                orjson.loads(line)
            for _ in range(written >> 22):
                target.write(block)

    _compare(lambda: _libraries(samples, {"id": "int", "text": "str"}), input=path)
    written, block = sum(file.stat().st_size for file in Path("out").rglob("*")), bytes(1 << 22)
    row(f"parsing once and writing as many bytes, on one core: {median(_fresh(floor) for _ in range(3)):.1f} s")


def images():
    """10,000 JPEGs of 100 KB into three formats. The baseline checks no image; feedbench checks each"""
    folder = pictures(10_000)

    def samples():
        files = enumerate(sorted(folder.glob("*/*.jpg")))
        return ({"id": n, "image": file.read_bytes(), "label": int(file.parent.name[5:])} for n, file in files)

    columns = {"id": "int", "image": "bytes", "label": "int"}
    _compare(lambda: _libraries(samples, columns), input=folder, modality="images")


def tokens():
    """150 MB of JSONL, against the tokenizer's batch rate on all cores with the texts in memory"""
    from tokenizers import Tokenizer

    texts = [json.loads(line)["text"] for line in jsonl(150).read_text().splitlines()]
    encode = Tokenizer.from_file(str(tokenizer() / "tokenizer.json")).encode_batch_fast
    batches = [texts[start : start + 1000] for start in range(0, len(texts), 1000)]
    _compare(lambda: timed(lambda: [len(encode(batch)) for batch in batches]), input=jsonl(150), modality="tokens")


def _time_and_peak(**settings):
    """Seconds, and the most memory that any of Ray's processes has held, in MB."""
    peak, done = [0], threading.Event()

    def look():
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error, OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak[0] = max(peak[0], int(status.split("VmHWM:")[1].split()[0]))

    def watch():
        while not done.wait(0.5):
            look()

    with connection.connect():
        threading.Thread(target=watch).start()
        seconds = _fresh(feedbench.prepare, output_dir="out", tokenizer=tokenizer(), **{"formats": THREE} | settings)
        done.set()
        look()
    shutil.rmtree("out")
    return f"{seconds:.1f} s", f"{peak[0] / 1e3:.0f} MB"


def _split_and_unsplit(file, modality):
    split = _time_and_peak(input=file, modality=modality)
    with patch.dict(MODALITIES, {modality: replace(MODALITIES[modality], piece_bytes=1 << 40)}):
        row(file.name, modality, *split, *_time_and_peak(input=file, modality=modality))


def sources():
    """the same 1 GB of text as one file of each kind: the time and the largest task's peak memory, then both unsplit"""
    import pyarrow.csv
    import pyarrow.json

    path, packed = jsonl(1000), Path("sources")
    shutil.rmtree(packed, ignore_errors=True)
    with connection.connect():
        made = feedbench.prepare(input=path, output_dir=packed, formats=OURS, shards=1, tokenizer=tokenizer())
    table = pyarrow.json.read_json(path).select(["text"])
    pyarrow.csv.write_csv(table, packed / "text.csv")
    pq.write_table(table, packed / "one-row-group.parquet", use_dictionary=False)
    del table
    for ending, codec in (("gz", "gzip"), ("zst", "zstd")):
        with path.open("rb") as source, pa.CompressedOutputStream(packed / f"text.jsonl.{ending}", codec) as target:
            shutil.copyfileobj(source, target)
    for file in (path, *sorted(packed.glob("*.*")), *(Path(made.shards(name)[0]) for name in OURS)):
        if not file.name.startswith("."):
            _split_and_unsplit(file, "text")
    with jsonl(150).open("rb") as source, pa.CompressedOutputStream(file := packed / "a.jsonl.zst", "zstd") as target:
        shutil.copyfileobj(source, target)
    _split_and_unsplit(file, "tokens")
    shutil.rmtree(packed)


def litdata():
    """one shard in LitData's format, from samples in memory: LitData's own writer against ours"""
    from litdata.streaming.writer import BinaryWriter

    def theirs(rows):
        Path("out").mkdir()
        writer = BinaryWriter("out", chunk_bytes=lit.CHUNK_BYTES)
        for number, sample in enumerate(rows):
            writer.add_item(number, sample)
        writer.done()

    def ours(table):
        Path("out").mkdir()
        writer = lit.LitDataWriter(Path("out"), 0, len(table))
        for batch in table.to_batches(1000):
            writer.write(batch)
        writer.close()

    texts = [json.loads(line)["text"] for line in jsonl(50).read_text().splitlines()]
    images = [file.read_bytes() for file in sorted(pictures(3000).glob("*/*.jpg"))[:600]]
    tokens = list(np.random.default_rng(0).integers(50_000, size=(25_000, 1024), dtype=np.uint16))
    for name, values in (("text", texts), ("image", images), ("tokens", tokens)):
        rows = [{"id": number, name: value} for number, value in enumerate(values)]
        column = pa.array(values, pa.list_(pa.uint16(), 1024) if name == "tokens" else None)
        table = pa.table({"id": range(len(values)), name: column})
        rounds = [(_fresh(theirs, rows), _fresh(ours, table)) for _ in range(3)]
        slow, fast = map(median, zip(*rounds, strict=True))
        row(name, f"BinaryWriter {slow:.2f} s", f"feedbench {fast:.2f} s", f"{slow / fast:.1f}x")


def memory():
    """the time, and the largest task's peak memory, at 1 GB and 10 GB, then in all formats"""
    row("1 GB", *_time_and_peak(input=jsonl(1000)))
    row("10 GB", *_time_and_peak(input=jsonl(10_000)))
    jsonl(10_000).unlink()
    row("1 GB, all formats", *_time_and_peak(input=jsonl(1000), formats=list(SHARDED_FORMATS)))
    row(
        "1 GB of images, all formats",
        *_time_and_peak(input=pictures(10_000), modality="images", formats=list(SHARDED_FORMATS)),
    )
    row(
        "50 MB as tokens, all formats",
        *_time_and_peak(input=jsonl(50), modality="tokens", formats=list(SHARDED_FORMATS)),
    )


if __name__ == "__main__":
    main([text, images, tokens, sources, litdata, memory])
