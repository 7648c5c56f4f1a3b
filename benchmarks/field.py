"""Every loader side by side, from a disk and from a store: python -m benchmarks.field [tokens memory images ...]"""

import importlib
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import feedbench
from benchmarks.common import ROOT, WORK, main, photos, row, source_code, timed, tokenizer
from feedbench.actors.contracts.names import SHARDED_FORMATS
from feedbench.actors.loaders import BUILT_IN

REMOTE = [name for name, spec in BUILT_IN.items() if not spec.local_only]
BACKENDS = {"backend": ["thread", "process"]}
FOR_A_STORE = {"litdata": {"max_pre_download": [2, 8]}}


def _tokens(shards, formats=(*SHARDED_FORMATS, "memmap", "array_record")):
    """Rows of 1,024 random tokens, in shards of 50 MB."""
    if not (path := WORK / f"tokens-{shards}.parquet").exists():
        rng = np.random.default_rng(0)
        with pq.ParquetWriter(path, pa.schema({"tokens": pa.list_(pa.int32(), 1 << 16)})) as writer:
            for _ in range(4 * shards):
                values = pa.array(rng.integers(1000, size=96 << 16, dtype=np.int32))
                writer.write_table(pa.table({"tokens": pa.FixedSizeListArray.from_arrays(values, 1 << 16)}))
    settings = {"tokenizer": tokenizer(), "formats": formats, "shards": shards, "output_dir": f"tokens-{shards}"}
    return feedbench.prepare(modality="tokens", input=path, **settings)


def _photos(count):
    formats = [*SHARDED_FORMATS, "files", "array_record"]
    settings = {"formats": formats, "shards": count // 500, "output_dir": f"shards-{count}"}
    return feedbench.prepare(modality="images", input=photos(count), **settings)


def _run(data, **settings):
    """Each loader's best cell."""
    usual = {"data_dir": str(Path(data.folder).parent), "step": "none", "epochs": 1, "repeats": 1, "num_workers": 2}
    cells = feedbench.run(**usual | settings).cells
    assert not [cell for cell in cells if cell["error"] or cell["verdict"] == "fail"], cells
    return {cell["loader"]: cell for cell in sorted(cells, key=lambda cell: cell["samples_per_sec"])}


def _show(name, best):
    rates = dict(
        sorted(((loader, cell["samples_per_sec"]) for loader, cell in best.items()), key=lambda each: -each[1])
    )
    other = max(rate for loader, rate in rates.items() if loader != "arrow")
    each = (f"{loader} {rate:,.0f} (w{best[loader]['num_workers']})" for loader, rate in rates.items())
    row(name, *each, f"{rates['arrow'] / other:.2f}x")


def _field(name, data, finals=None, **settings):
    """One trial of every setting, and then five of arrow's best and of the two best others', in rounds."""
    _show(f"{name}, first looks", best := _run(data, **settings))
    others = sorted(best.keys() - {"arrow"}, key=lambda loader: -best[loader]["samples_per_sec"])[:2]
    chosen = {loader: best[loader] for loader in ("arrow", *others)}
    shape = {"loader": list(chosen), "num_workers": [cell["num_workers"] for cell in chosen.values()], "repeats": 5}
    shape["options"] = {loader: cell["options"] for loader, cell in chosen.items()}
    _show(name, final := _run(data, **settings | shape | (finals or {})))
    return final


def tokens():
    """400 MB of packed tokens, at the better of 0 and 2 workers"""
    data, loaders = _tokens(8), [name for name in BUILT_IN if name != "torch"]
    _field(
        "warm", data, {"epochs": 3}, loader=loaders, num_workers=[0, 2], options={"grain": BACKENDS, "spdl": BACKENDS}
    )
    both = {"loader": ["arrow", "memmap"], "num_workers": 0, "repeats": 9}
    _show("cold", _run(data, cache="cold", **both))
    _show("warm, once read from the disk", _run(data, epochs=3, **both))


def memory():
    """3.2 GB of packed tokens where the page cache has room for a third: samples/s, in turns of 5 s"""
    from feedbench import helpers, transforms
    from feedbench.actors.metrics import page_cache

    data = _tokens(64, ("arrow", "memmap"))
    ctx = helpers.loader_context(data, transforms.shared(data), batch_size=64, torch_threads=1)
    recipes = {name: importlib.import_module(BUILT_IN[name].module) for name in ("arrow", "memmap")}
    page_cache.empty(files := data.files_of(recipes))
    ballast = np.ones(page_cache.room() * 4 // 3 - data.bytes_of("memmap") // 3, np.uint8)

    def rate(name, epoch):
        page_cache.empty(files)
        helpers.set_epoch(loader := recipes[name].make(ctx), epoch)
        samples, began = 0, time.perf_counter()
        for batch in loader:
            samples += len(batch["id"])
            if time.perf_counter() - began > 5:
                break
        return samples / (time.perf_counter() - began)

    ours, theirs = map(median, zip(*([rate(name, epoch) for name in recipes] for epoch in range(3)), strict=True))
    row(f"arrow {ours:,.0f}", f"memmap {theirs:,.0f}", f"{ours / theirs:.1f}x", f"{ballast.nbytes / 1e9:.1f} GB held")


def images():
    """100 KB photos, warm, with 2 workers"""
    options = {"grain": BACKENDS, "spdl": BACKENDS, "litdata": BACKENDS}
    _field("photos", _photos(3000), loader=[name for name in BUILT_IN if name != "memmap"], options=options, epochs=2)


def text():
    """Python source, tokenised to 128, at the better of 0 and 2 workers"""
    formats = [*SHARDED_FORMATS, "array_record"]
    data = feedbench.prepare(input=source_code(30_000), tokenizer=tokenizer(), formats=formats, output_dir="source")
    loaders, options = [name for name in BUILT_IN if not BUILT_IN[name].field], {"grain": BACKENDS, "spdl": BACKENDS}
    _field("text", data, loader=loaders, options=options, num_workers=[0, 2], epochs=2)


def store():
    """the first epoch from an imitated store at 30 ms and 90 MB/s, in shards of 50 MB, at 2 or 8 workers"""
    for name, data in (("tokens", _tokens(8)), ("photos", _photos(6000))):
        settings = {"loader": REMOTE, "imitate_storage": "s3", "options": FOR_A_STORE}
        finals = {"num_workers": [0, 2, 8]} if name == "tokens" else {}
        ours = _field(name, data, finals, num_workers=[2, 8], **settings)["arrow"]
        row("arrow", *(f"{key} {ours[key]:.2f}" for key in ("shuffle_score", "memory_gb", "store_cpu_pct")))
    _show("photos from the disk", _run(data, loader=["arrow", "litdata"], repeats=3))


def imitation():
    """what a plain client measures, against what was asked: the median of 9 requests"""
    sys.path.insert(0, str(ROOT / "tests/unit"))
    sys.path.insert(0, str(ROOT / "tests"))
    from obstore.store import S3Store
    from test_imitation import BUCKET, serving

    Path("object").write_bytes(bytes(50_000_000))
    for delay, rate in ((30, 90), (10, 300), (100, 20), (300, 2)):
        with serving({"object": str(WORK / "object")}, f"{delay}:{rate}"):
            fetch, size = S3Store(BUCKET).get_range, min(rate * 500_000, 50_000_000)
            first, whole = (median(timed(fetch, "object", start=0, length=n) for _ in range(9)) for n in (1, size))
        row(f"{delay} ms, {rate} MB/s", f"{1000 * first:.1f} ms", f"{size / (whole - first) / 1e6:.1f} MB/s")


def seaweed():
    """100 KB photos: the imitation at 30 ms against SeaweedFS behind 30 ms, neither with a limit on bandwidth"""
    sys.path.insert(0, str(ROOT / "tests"))
    from s3_store import PRIVATE, far_away, pointed_at, s3_store, upload

    data = feedbench.prepare(modality="images", input=photos(2000), shards=20, output_dir="shards-of-10")
    with tempfile.TemporaryDirectory(dir=WORK) as folder, s3_store(Path(folder), volumes=200) as real:
        with mock.patch.dict(os.environ, AWS_MAX_ATTEMPTS="9"):  # it refuses a write while it starts a new volume
            upload(data.folder, f"{PRIVATE}/photos/images")
        with far_away(real) as port, pointed_at(port):
            theirs = _run(data, data_dir=f"{PRIVATE}/photos", loader=REMOTE, repeats=3)
            ours = _run(data, imitate_storage="30:99999", loader=REMOTE, repeats=3)
    for loader in REMOTE:
        imitated, measured = ours[loader]["samples_per_sec"], theirs[loader]["samples_per_sec"]
        row(loader, f"{imitated:,.0f}", f"{measured:,.0f}", f"{imitated / measured:.2f}x")


if __name__ == "__main__":
    main([tokens, memory, images, text, store, imitation, seaweed])
