"""The public ArrowLoader."""

import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.loaders.exact.lending import Lender, shelf_of
from actors.loaders.exact.order import Order
from analysis.audit.shuffle import shuffle_score
from feedbench import ArrowLoader, UsageError


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


@given(st.integers(1, 5), st.integers(1, 40), st.booleans(), st.booleans(), st.integers(0, 9))
def test_each_sample_comes_once_in_equal_counts(data_dir, ranks, size, shuffle, drop_last, seed):
    settings = {"world_size": ranks, "shuffle": shuffle, "drop_last": drop_last, "seed": seed}
    loaders = [ArrowLoader(data_dir / "tokens/arrow", size, rank=rank, **settings) for rank in range(ranks)]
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
    with pytest.raises(UsageError, match="batch_size=8"):
        ArrowLoader(data_dir / "text/arrow", 9).load_state_dict(stopped.state_dict())


@pytest.mark.parametrize(("rows", "block_rows"), [(3000, 1024), (500_000, 128), (400_001, 1024), (200_000, 2)])
def test_the_order_is_a_permutation_that_shuffles_well(rows, block_rows):
    order = Order(rows, block_rows, seed=0, epoch=1, shuffle=True).between(0, rows)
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
    with pytest.raises(UsageError, match="is remote"):
        ArrowLoader("s3://bucket/text/arrow", 8)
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
    assert len({worker for worker, _, _ in loader._shelf}) == 2  # nothing is kept of workers that have ended


def test_shared_memory_that_was_let_go_is_used_again():
    lender, shelf = Lender("loader", "column", 3), shelf_of("loader")
    for number in range(10):
        rebuild, description = lender.send(np.full(9, number)).__reduce__()
        assert rebuild(*description).tolist() == [number] * 9
    assert len(shelf) == 1
