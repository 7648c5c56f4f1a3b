"""The public ArrowLoader."""

import json
import pickle
import resource
import shutil
import subprocess
import sys
from functools import cache
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from feedbench import ArrowLoader, UsageError
from feedbench.actors.loaders.arrow_loader import files
from feedbench.actors.loaders.arrow_loader.order import Blocks, Order
from feedbench.actors.loaders.arrow_loader.progress import MOST_PEEKS
from feedbench.actors.loaders.arrow_loader.shm_pool import ShmPool, segments_of
from feedbench.analysis.audit.shuffle import shuffle_score


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


@given(st.integers(1, 5), st.integers(1, 40), st.booleans(), st.booleans(), st.integers(0, 9))
def test_each_sample_comes_once_in_equal_counts(data_dir, ranks, size, shuffle, drop_last, seed):
    plan = {"world_size": ranks, "shuffle": shuffle, "drop_last": drop_last, "seed": seed}
    loaders = [ArrowLoader(data_dir / "tokens/arrow", size, rank=rank, **plan) for rank in range(ranks)]
    left_out = []
    for _ in range(3):
        by_rank = [ids(loader) for loader in loaders]
        assert {len(batches) for batches in by_rank} == {len(loaders[0])}
        assert all(len(batch) == size for batches in by_rank for batch in batches[:-1])
        delivered = [n for batches in by_rank for batch in batches for n in batch]
        assert len(delivered) == len(set(delivered)) == 211 - loaders[0].left_out
        left_out.append(frozenset(range(211)) - frozenset(delivered))
    assert not loaders[0].left_out or len(set(left_out)) > 1


def test_neither_the_order_nor_resuming_depends_on_the_workers(data_dir):
    def loader(workers):
        return ArrowLoader(data_dir / "text/arrow", 8, seed=3, num_workers=workers)

    unbroken = loader(0)
    first, second, third = ids(unbroken), ids(unbroken), ids(unbroken)
    assert first != second

    stopped = loader(2)
    stopped.set_epoch(1)
    assert ids(islice(stopped, 5)) == second[:5]
    restored = loader(1)
    restored.load_state_dict(stopped.state_dict())
    restored.set_epoch(1)  # as a training loop does
    assert (ids(restored), ids(restored)) == (second[5:], third)
    with pytest.raises(UsageError, match="seed=3"):
        ArrowLoader(data_dir / "text/arrow", 8).load_state_dict(stopped.state_dict())


shapes = st.tuples(st.integers(1, 6), st.integers(1, 12))


@given(st.lists(st.tuples(shapes, st.integers(0, 9)), min_size=1, max_size=4), shapes, st.booleans(), st.booleans())
def test_an_epoch_goes_on_exactly_on_any_other_ranks(data_dir, stops, last, shuffle, drop_last):
    state, delivered = None, []
    for (ranks, size), batches in [*stops, (last, None)]:
        plan = {"world_size": ranks, "shuffle": shuffle, "drop_last": drop_last}
        loaders = [ArrowLoader(data_dir / "tokens/arrow", size, rank=rank, **plan) for rank in range(ranks)]
        by_rank, passes = [], []
        for loader in loaders:
            if state:
                loader.load_state_dict(json.loads(json.dumps(state)))
            loader.set_epoch(2)
            passes.append(iter(loader))
            by_rank.append(ids(islice(passes[-1], batches)))
        assert len(set(map(len, by_rank))) == 1
        delivered += [n for rank in by_rank for batch in rank for n in batch]
        state = loaders[0].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
        if state["epoch"] == 3:
            break
    widest = max(r * (s if drop_last else 1) for r, s in (last, *(shape for shape, _ in stops)))
    assert len(delivered) == len(set(delivered)) > 211 - widest
    assert ids(loaders[0]) == ids(after := fresh_at(data_dir, 3, size, plan)) and len(after) == len(loaders[0])


def fresh_at(data_dir, epoch, size, plan):
    loader = ArrowLoader(data_dir / "tokens/arrow", size, rank=0, **plan)
    loader.set_epoch(epoch)
    return loader


@pytest.mark.parametrize("width", [256, 64])
@pytest.mark.parametrize(("rows", "block_rows"), [(3000, 1024), (500_000, 128), (400_001, 1024), (200_000, 2)])
def test_the_order_is_a_permutation_that_shuffles_well(rows, block_rows, width):
    epoch = Order(Blocks(np.append(np.arange(0, rows, block_rows), rows), width), seed=0, epoch=1, shuffle=True)
    order = np.concatenate([np.take(*epoch.rows_of(window)) for window in range(len(epoch.starts) - 1)])
    assert np.array_equal(np.sort(order), np.arange(rows))
    for size in (8, 64, 256):
        assert shuffle_score([(order, np.full(rows // size, size))], rows, 1) >= 0.9


def test_it_needs_no_ray(data_dir):
    script = f"import sys, feedbench; b = next(iter(feedbench.ArrowLoader('{data_dir}/text/arrow', 2, shuffle=False)));"
    output = subprocess.check_output(
        [sys.executable, "-c", script + "print(b['text'][0], 'ray' in sys.modules)"], text=True
    )
    assert output.split() == ["document", "0", "False"]


def test_what_it_cannot_serve_is_refused(data_dir):
    with pytest.raises(UsageError, match="reads a folder or an s3"):
        ArrowLoader("gs://bucket/text/arrow", 8)
    with pytest.raises(UsageError, match=r"Name its folder .*text/arrow"):
        ArrowLoader(data_dir / "text", 8)
    with pytest.raises(UsageError, match="there is no folder"):
        ArrowLoader(data_dir / "txet/arrow", 8)
    Path("a.arrow").write_bytes((data_dir / "text/arrow/shard-000000.arrow").read_bytes()[:-30])
    with pytest.raises(UsageError, match="not a whole Arrow file"):
        ArrowLoader(".", 8)
    table = pa.table({"id": [0] * 1000})
    with pa.ipc.new_file("a.arrow", table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table)
    with pytest.raises(UsageError, match="compressed"):
        ArrowLoader(".", 8)


def _large(columns):
    return {"id": columns["id"], "large": np.repeat(columns["id"][:, None], 30_000, axis=1)}


@pytest.mark.parametrize(("keep_every", "persistent"), [(1, True), (5, True), (5, False)])
def test_shared_memory_is_never_reused_under_a_batch_that_is_still_held(data_dir, keep_every, persistent):
    workers, kept = {"num_workers": 2, "persistent_workers": persistent}, []
    loader = ArrowLoader(data_dir / "tokens/arrow", 4, transform=_large, **workers)
    for batches in (7, None, None):
        for number, batch in enumerate(islice(loader, batches)):
            assert (batch["large"] == batch["id"][:, None]).all()
            if number % keep_every == 0:
                kept.append((batch["id"], batch["large"].T[-1]))  # only a view of it
    assert all((ids == view).all() for ids, view in kept)
    assert len({worker for worker, _, _ in loader._segments}) == 2  # nothing is kept of workers that have ended


def test_shared_memory_that_was_let_go_is_used_again():
    pool, segments = ShmPool("loader", "column", 3), segments_of("loader")
    for number in range(10):
        rebuild, description = pool.send(np.full(9, number)).__reduce__()
        assert rebuild(*description).tolist() == [number] * 9
    assert len(segments) == 1


WORKERS = [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": False}]
BATCHES = 6


def six_batches(data_dir, **more):
    return ArrowLoader(data_dir / "tokens/arrow", 40, **more)


@cache
def epoch_ids(data_dir, epoch):
    loader = six_batches(data_dir)
    loader.set_epoch(epoch)
    return ids(loader)


def place(loader):
    state = loader.state_dict()
    return state["epoch"], state["batches_done"]


def restore(loader, epoch, done):
    """From a state as every release has stored it."""
    plan = {"samples": 211, "batch_size": 40, "world_size": 1, "seed": 0, "shuffle": True, "drop_last": False}
    loader.load_state_dict({"epoch": epoch, "batches_done": done} | plan)


LOOPS = st.fixed_dictionaries(
    {
        "before": st.lists(
            st.just(("peek",))
            | st.tuples(st.just("set_epoch"), st.integers(0, 2))
            | st.tuples(st.just("restore"), st.integers(0, 2), st.integers(0, BATCHES - 1)),
            max_size=3,
        ),
        "peek_at": st.sets(st.integers(1, BATCHES), max_size=2),
        "set_epoch_at": st.integers(2, 3 * BATCHES),
        "break_at": st.integers(2, 2 * BATCHES),
    }
)


@pytest.mark.filterwarnings("ignore:the state was saved in epoch")
@pytest.mark.parametrize(("workers", "examples"), list(zip(WORKERS, (300, 12, 4), strict=True)))
def test_any_program_gets_what_it_would_without_its_peeks(data_dir, workers, examples):
    @settings(max_examples=examples)
    @given(st.lists(LOOPS, min_size=2, max_size=4))
    def check(loops):
        loader, coming, restored = six_batches(data_dir, **workers), 0, {}
        for loop in loops:
            for action, *numbers in loop["before"]:
                if action == "peek":
                    next(iter(loader))
                elif action == "set_epoch":
                    loader.set_epoch(coming := numbers[0])
                else:
                    restore(loader, *numbers)
                    coming, restored = numbers[0], dict([numbers])
            epoch, done = coming, restored.get(coming, 0)
            coming, restored, step = epoch + 1, {}, 0
            for batch in loader:
                assert batch["id"].tolist() == epoch_ids(data_dir, epoch)[done]
                step, done = step + 1, done + 1
                if step in loop["peek_at"]:
                    next(iter(loader))
                if step == loop["set_epoch_at"]:
                    loader.set_epoch(coming := 7)
                assert place(loader) == (epoch, done)
                if step == loop["break_at"]:
                    break
            else:
                assert (done, place(loader)) == (BATCHES, (coming, 0))

    check()


@pytest.mark.parametrize("workers", WORKERS)
def test_passes_that_overlap_are_each_exact_and_have_no_one_state(data_dir, workers):
    loader = six_batches(data_dir, **workers)
    first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert (ids(first), ids(second)) == (epoch_ids(data_dir, 0), epoch_ids(data_dir, 1))

    outer = iter(loader)
    begun = ids(islice(outer, 2))
    assert ids(loader) == epoch_ids(data_dir, 3)
    with pytest.raises(UsageError, match="overlap"):
        loader.state_dict()
    begun += ids(islice(outer, 1))
    assert place(loader) == (2, 3)
    assert begun + ids(outer) == epoch_ids(data_dir, 2)


def test_an_iterator_that_is_kept_but_not_used_stands_in_no_loops_way(data_dir):
    loader = six_batches(data_dir)
    next(peek := iter(loader))
    kept = iter(loader)
    assert ids(islice(kept, 2)) == epoch_ids(data_dir, 0)[:2]
    assert [place(loader) for _ in loader][1:] == [(1, done) for done in range(2, BATCHES + 1)]
    del kept
    assert place(loader) == (2, 0)
    restore(loader, 4, 1)
    with pytest.raises(UsageError, match="during this pass"):
        next(peek)
    assert ids(loader) == epoch_ids(data_dir, 4)[1:]


def test_a_state_after_a_break(data_dir):
    loader = six_batches(data_dir)
    ids(islice(loader, 1))
    with pytest.warns(UserWarning, match="only a peek"):
        assert place(loader) == (0, 1)
    loader.set_epoch(0)
    assert place(loader) == (0, 0)
    ids(islice(loader, 3))
    next(iter(loader))
    assert place(loader) == (0, 3)
    restore(loader, 0, BATCHES)
    assert next(iter(loader), None) is None
    loader.set_epoch(0)
    assert (ids(loader), ids(loader)) == ([], epoch_ids(data_dir, 1))
    with pytest.raises(UsageError, match="an epoch has 6 batches"):
        restore(loader, 0, BATCHES + 1)


def test_a_loop_of_nothing_but_peeks_never_trains_on_one_batch_for_ever(data_dir):
    alone = six_batches(data_dir)
    taken = ids(next(iter(alone)) for _ in range(MOST_PEEKS + 2))
    assert taken[-3:] == [epoch_ids(data_dir, epoch)[0] for epoch in range(3)]
    resumed, among_ranks = six_batches(data_dir), six_batches(data_dir, world_size=2)
    restore(resumed, 0, 2)
    for loader in (resumed, among_ranks):
        with pytest.raises(UsageError, match="the same batch"):
            ids(next(iter(loader)) for _ in range(MOST_PEEKS + 1))
        loader.set_epoch(1)
        assert len(ids(loader)) == len(loader)


def test_workers_that_do_not_persist_end_with_their_pass(data_dir):
    loader, before = six_batches(data_dir, **WORKERS[2]), set(psutil.Process().children())
    for batches in (1, None):
        ids(islice(loader, batches))
        assert set(psutil.Process().children()) <= before


@pytest.mark.filterwarnings("ignore:pin_memory")
@pytest.mark.parametrize("workers", [0, 1])
def test_it_takes_the_settings_that_torch_takes(data_dir, workers):
    others = {"timeout": 60, "worker_init_fn": np.random.seed, "multiprocessing_context": "fork"}
    loader = six_batches(data_dir, num_workers=workers, pin_memory=True, prefetch_factor=None, **others)
    assert ids(loader) == epoch_ids(data_dir, 0)
    assert next(iter(loader))["id"].is_pinned() == torch.cuda.is_available()


def test_more_shards_than_descriptors(monkeypatch):
    for number in range(1100):
        table = pa.table({"id": [number], "text": [str(number)]})
        with pa.ipc.new_file(f"shard-{number:06d}.arrow", table.schema) as writer:
            writer.write_table(table)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        texts = [text for batch in ArrowLoader(".", 500, num_workers=1) for text in batch["text"]]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sorted(map(int, texts)) == list(range(1100))

    monkeypatch.setattr(files, "_MAP_LIMIT", limit := Path("max_map_count"))
    limit.write_text("1000")
    with pytest.raises(UsageError, match=r"1,100 shards.*vm.max_map_count=1000") as refusal:
        ArrowLoader(".", 500)
    limit.write_text(str(refusal.value).rpartition("=")[2].rstrip("."))
    assert len(ArrowLoader(".", 500)) == 3


def copy_of(data_dir, with_manifest):
    shutil.copytree(data_dir / "text/arrow", "arrow")
    if with_manifest:
        shutil.copy(data_dir / "text/manifest.json", ".")
    else:
        Path("manifest.json").write_text('{"of": "another program"}')
    assert sum(map(len, ids(ArrowLoader("arrow", 50)))) == 211
    return sorted(Path("arrow").glob("*.arrow"))


@pytest.mark.parametrize("with_manifest", [True, False])
@pytest.mark.parametrize("shard", [0, 5, 11])
def test_a_missing_shard_is_refused(data_dir, shard, with_manifest):
    copy_of(data_dir, with_manifest)[shard].unlink()
    with pytest.raises(UsageError, match=r"(is|are) missing"):
        ArrowLoader("arrow", 8)


@pytest.mark.parametrize("with_manifest", [True, False])
@pytest.mark.parametrize("name", ["a.arrow", "shard-000003 copy.arrow", "shard-000004.arrow", "shard-000012.arrow"])
def test_a_doubled_shard_is_refused(data_dir, name, with_manifest):
    shutil.copy(copy_of(data_dir, with_manifest)[3], f"arrow/{name}")
    with pytest.raises(UsageError, match=r"manifest|doubled"):
        ArrowLoader("arrow", 8)


@pytest.mark.parametrize(
    ("column", "buffer", "at", "damage", "expected"),
    [
        ("text", 1, 0, [3], "02.arrow has damaged offsets"),
        ("text", 1, 5, [1 << 30], "02.arrow has damaged offsets"),
        ("text", 1, 5, [-9], "02.arrow has damaged offsets"),
        ("text", 1, 3, [0] * 9, "02.arrow has damaged offsets"),
        ("text", 1, 0, [0] * 19, "02.arrow has damaged offsets"),
        ("text", 2, 3, [-1], "not UTF-8"),
        ("id", 1, 6, [0], "02.arrow has damaged ids"),
    ],
)
def test_damage_is_found_before_its_samples_are_delivered(data_dir, column, buffer, at, damage, expected):
    shard = copy_of(data_dir, True)[2]
    content = pa.py_buffer(data := bytearray(shard.read_bytes()))
    start = pa.ipc.open_file(content).get_batch(0)[column].buffers()[buffer].address - content.address
    np.frombuffer(data, np.int32, len(damage), start + 4 * at)[:] = damage
    shard.write_bytes(data)
    with pytest.raises(UsageError, match=expected):
        for batch in ArrowLoader("arrow", 1):
            assert batch["text"][0].startswith(f"document {batch['id'][0]} ")


def test_a_spawned_worker_refuses_shards_that_have_changed(data_dir):
    last = copy_of(data_dir, False)[-1]
    sent = pickle.dumps(loader := ArrowLoader("arrow", 50))
    assert ids(pickle.loads(sent)) == ids(loader)
    table = pa.ipc.open_file(last.read_bytes()).read_all()[:3]
    with pa.ipc.new_file(str(last), table.schema) as writer:
        writer.write_table(table)
    with pytest.raises(UsageError, match="has changed"):
        pickle.loads(sent)


def test_a_loop_that_begins_before_the_restored_epoch_is_warned(data_dir, recwarn):
    loader = six_batches(data_dir)
    restore(loader, 2, 3)
    loader.set_epoch(0)
    with pytest.warns(UserWarning, match=r"saved in epoch 2, and set_epoch\(0\)"):
        iter(loader)
    loader.set_epoch(2)
    assert (len(list(loader)), len(recwarn)) == (3, 0)


def test_reading_ahead_stops_once_the_data_is_cached_and_is_slower_to_stop_again(monkeypatch):
    def asked(reads):
        usages = (SimpleNamespace(ru_inblock=int(each), ru_majflt=0) for each in reads)
        monkeypatch.setattr(resource, "getrusage", lambda _: next(usages))
        read_ahead = files.ReadAhead()
        return "".join("y" if read_ahead.is_needed() else "-" for _ in reads)

    assert asked("00000") == "yy---"
    assert asked("0123333") == "yyyyy--"
    assert asked("00011111111") == "yy-yyyy----"
