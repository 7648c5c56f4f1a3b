"""`prepare` against the libraries' own writers.

python -m benchmarks.prepare [text images tokens memory]
"""

import json
import os
import shutil
import threading
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path

import orjson
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import feedbench
from actors.contracts.names import TAR_MEMBERS
from benchmarks.common import jsonl, main, pictures, row, timed, tokenizer
from orchestrator import cluster

THREE = ["parquet", "webdataset", "mds"]


def _fresh(action, *arguments, **settings):
    shutil.rmtree("out", ignore_errors=True)
    os.sync()
    return timed(action, *arguments, **settings)


def _ours(**settings):
    """Twice, since the first time the workers import our code. Ray's start stands apart."""
    start = time.perf_counter()
    with cluster.connect():
        ray_seconds = time.perf_counter() - start
        return [
            _fresh(feedbench.prepare, output_dir="out", tokenizer=tokenizer(), **settings) for _ in range(2)
        ], ray_seconds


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
                    {"__key__": f"{sample['id']:010d}"} | {TAR_MEMBERS[k]: v for k, v in sample.items() if k != "id"}
                )
        with MDSWriter(out="out/mds", columns=columns) as mds:
            for sample in samples():
                mds.write(sample)

    return _fresh(write)


def _compare(ours, baseline):
    (first, second), ray_seconds = ours
    row(
        f"libraries {baseline:.1f} s",
        f"feedbench {first:.1f} s, again {second:.1f} s",
        f"{baseline / first:.1f}x",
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

    baseline, ours = _libraries(samples, {"id": "int", "text": "str"}), _ours(input=path, formats=THREE)
    written, block = sum(file.stat().st_size for file in Path("out").rglob("*")), bytes(1 << 22)
    _compare(ours, baseline)
    row(f"parsing once and writing as many bytes, on one core: {_fresh(floor):.1f} s")


def images():
    """10,000 JPEGs of 100 KB into three formats. The baseline checks no image; feedbench checks each"""
    folder = pictures(10_000)

    def samples():
        files = enumerate(sorted(folder.glob("*/*.jpg")))
        return ({"id": n, "image": file.read_bytes(), "label": int(file.parent.name[5:])} for n, file in files)

    baseline = _libraries(samples, {"id": "int", "image": "bytes", "label": "int"})
    _compare(_ours(input=folder, modality="images", formats=THREE), baseline)


def tokens():
    """150 MB of JSONL, against the tokenizer's batch rate on all cores with the texts in memory"""
    from tokenizers import Tokenizer

    texts = [json.loads(line)["text"] for line in jsonl(150).read_text().splitlines()]
    encode = Tokenizer.from_file(str(tokenizer() / "tokenizer.json")).encode_batch_fast
    alone = timed(lambda: [len(encode(texts[start : start + 1000])) for start in range(0, len(texts), 1000)])
    (first, _), _ = _ours(input=jsonl(150), modality="tokens", formats=THREE)
    row(f"tokenizer {alone:.1f} s", f"feedbench {first:.1f} s", f"{alone / first:.0%} of its rate")


def memory():
    """the largest task's peak, and the time, at 1 GB and 10 GB"""
    for megabytes in (1000, 10_000):
        path, peak, done = jsonl(megabytes), [0], threading.Event()

        def watch(peak=peak, done=done):
            while not done.wait(0.5):
                for process in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error, OSError, IndexError):
                        status = Path(f"/proc/{process.pid}/status").read_text()
                        peak[0] = max(peak[0], int(status.split("VmHWM:")[1].split()[0]))

        with cluster.connect():
            threading.Thread(target=watch).start()
            seconds = _fresh(feedbench.prepare, input=path, formats=THREE, output_dir="out", tokenizer=tokenizer())
            done.set()
        row(f"{megabytes // 1000} GB", f"{seconds:.1f} s", f"{peak[0] / 1e3:.0f} MB")
    shutil.rmtree("out")
    path.unlink()


if __name__ == "__main__":
    main([text, images, tokens, memory])
