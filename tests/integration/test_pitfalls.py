"""What the real libraries deliver when they are set up as people set them up. docs/pitfalls.md lists the same."""

import json
import shlex

import pytest
from support import ROOT, by_function, causes, cli, kinds, message, own, write_jsonl

import feedbench

pytestmark = pytest.mark.usefixtures("ray_here")


@pytest.fixture
def audit(tokenizer):
    def call(names, formats, samples, shards, **settings):
        feedbench.prepare(
            input=write_jsonl("a.jsonl", ["x"] * samples), formats=formats, shards=shards, tokenizer=tokenizer
        )
        loaders = [own(name, "pitfalls") for name in names.split()]
        usual = {"batch_size": 10, "num_workers": 4, "epochs": 1, "stored_shuffled": True}
        return by_function(feedbench.audit(loader=loaders, **usual | settings).cells).values()

    return call


def test_litdatas_batches_are_right_and_its_counter_overshoots(audit):
    from litdata import StreamingDataLoader, StreamingDataset

    (cell,) = audit("lit", "litdata", 100, 4, batch_size=4, epochs=2)
    first = cell["epochs"][0]
    assert (cell["verdict"], first["batches"], first["declared_batches"]) == ("pass", [25], [25])
    loader = StreamingDataLoader(StreamingDataset("data-output/text/litdata"), batch_size=8, num_workers=2)
    assert (sum(len(batch["id"]) for batch in loader), loader.state_dict()["num_samples_yielded"]) == (100, 104)


def test_datasets_leaves_a_worker_idle_when_files_are_few(audit):
    (cell,) = audit("hf_plain", "parquet", 300, 3)
    assert kinds(cell) == {"idle_workers": "warn"}
    assert "1 of 4 workers" in message(cell, "idle_workers")
    assert "3 shards from 3 files for 4 workers" in message(cell, "idle_workers")


def test_datasets_leaves_a_worker_idle_after_shard(audit):
    (cell,) = audit("hf_sharded", "parquet", 1200, 12)
    assert kinds(cell) == {"missing": "fail", "idle_workers": "warn"}
    assert "(by worker 100, 100, 100, 0)" in message(cell, "missing")
    assert "3 shards from 12 files for 4 workers. What reduced it: .shard() kept 3 of 12" in message(
        cell, "idle_workers"
    )


def test_webdataset_with_fewer_shards_than_workers(audit):
    plain, unchecked = audit("wds_plain wds_unchecked", "webdataset", 100, 2)
    assert "ValueError: No samples found" in plain["error"]
    assert kinds(unchecked) == {"idle_workers": "warn"}
    assert "2 of 4 workers" in message(unchecked, "idle_workers")
    assert "webdataset splits by shard, and has 2 shards" in message(unchecked, "idle_workers")


def test_webdataset_on_two_ranks(audit):
    by_node, unsplit = audit("wds_by_node wds_unsplit", "webdataset", 150, 3, ranks=2, num_workers=1)
    assert (kinds(by_node), by_node["epochs"][0]["batches"]) == ({"uneven_ranks": "fail"}, [10, 5])
    assert (kinds(unsplit), unsplit["epochs"][0]["duplicates"]) == ({"duplicates": "fail"}, 150)
    assert causes(by_node) | causes(unsplit) == {"shards_do_not_divide", "ranks_alike"}


def test_webdatasets_detshuffle_repeats_its_order_when_workers_restart(audit):
    (cell,) = audit("wds_detshuffle", "webdataset", 200, 4, num_workers=2, epochs=2)
    assert (kinds(cell), causes(cell)) == ({"same_order": "fail"}, {"workers_restart"})


def test_mosaic_pads_silently(audit):
    (cell,) = audit("mosaic", "mds", 101, 4, ranks=2, num_workers=1)
    assert (kinds(cell), cell["epochs"][0]["delivered"], cell["epochs"][0]["duplicates"]) == (
        {"duplicates": "warn"},
        102,
        1,
    )
    assert causes(cell) == {"padding"}


def test_mosaic_behind_a_map_style_wrapper_never_shuffles(audit):
    wrapped, plain = audit("mosaic_wrapped mosaic", "mds", 400, 4, num_workers=2, epochs=2)
    assert (kinds(wrapped), kinds(plain)) == ({"same_order": "warn"}, {})
    assert wrapped["shuffle_score"] < 0.02 < 0.8 < plain["shuffle_score"]


def test_ray_datas_equal_split_drops_a_row_in_each_epoch(audit):
    (cell,) = audit("ray_split", "parquet", 101, 1, ranks=2, epochs=2, shuffle=False)
    assert (kinds(cell), [epoch["missing"] for epoch in cell["epochs"]]) == ({"missing": "warn"}, [1, 1])
    assert "50 on rank 0, 50 on rank 1" in message(cell, "missing")


@pytest.mark.long
def test_litdatas_second_restore_forgets_the_epoch(audit):
    """The built-in loader has the remedy, and test_loaders.py holds it to the same check."""
    (plain,) = audit("lit", "litdata", 200, 4, num_workers=1, epochs=2, check_resume=True)
    assert causes(plain) == {"second_restore"}
    assert "a second time in epoch 1" in message(plain, "resume_mismatch")


def test_litdata_gives_the_last_rank_what_is_left_over(audit):
    kept, dropped = audit("lit_keeps_all lit", "litdata", 207, 4, ranks=2, num_workers=1)
    assert (causes(kept), causes(dropped)) == ({"last_batch"}, {"drop_last"})


def test_webdataset_resampled_and_with_a_damaged_shard(audit):
    names = "wds_resampled wds_epoch_on_the_data_set wds_swallows"
    resampled, too_long, swallows = audit(names, "webdataset", 640, 32, num_workers=2, epochs=2)
    assert (causes(resampled), causes(too_long)) == ({"replacement"}, {"replacement", "epoch_per_worker"})
    assert "same_ids_lost" in causes(swallows) and "one run of ids" in message(swallows, "missing")


def test_datasets_filtered_after_the_split_and_interleaved(audit):
    shape = {"ranks": 2, "num_workers": 1, "epochs": 2, "shuffle": False}
    filtered, first, every = audit("hf_filtered hf_first_exhausted hf_all_exhausted", "parquet", 400, 4, **shape)
    assert "a filter" in message(filtered, "uneven_ranks")
    assert "same_ids_lost" in causes(first) and "one run of ids" in message(first, "missing")
    assert "ids 360 to 399" in message(every, "duplicates")


def test_datasets_loses_its_shuffle_buffer_in_a_restore(audit):
    (cell,) = audit("hf_stateful", "parquet", 300, 1, num_workers=0, epochs=2, check_resume=True)
    assert causes(cell) == {"state_ahead"}


def test_accelerate(audit):
    shape = {"ranks": 2, "num_workers": 0, "epochs": 2}
    twice, once = audit("accelerate_after_a_sampler accelerate_alone", "parquet", 205, 1, **shape)
    assert (causes(twice), causes(once), once["verdict"]) == ({"split_twice", "padding"}, {"padding"}, "warn")
    (cell,) = audit("accelerate_stateful", "parquet", 205, 1, check_resume=True, **shape | {"ranks": 1})
    assert "epoch_not_saved" in causes(cell)


def _example(name, output_dir):
    """Runs the first command in an example's docstring."""
    source = (ROOT / "examples" / name).read_text().replace("\\\n", "")
    command = next(line for line in source.splitlines() if line.strip().startswith("feedbench "))
    result = cli(*shlex.split(command)[1:], "--json", "--output-dir", output_dir, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["cells"]


def test_the_example_of_short_batches(tmp_path):
    old, today = _example("short_batches.py", tmp_path)
    assert (kinds(old), today["verdict"]) == ({"short_batches": "warn", "len_mismatch": "warn"}, "pass")
    assert "4 short batches in epoch 0, of 1, 1, 1, 1 samples" in message(old, "short_batches")
    assert "len() says 25 batches, and rank 0 got 28" in message(old, "len_mismatch")
    assert "loses the last 3 batches, 3 of this rank's 100 samples" in message(old, "len_mismatch")


def test_the_example_of_an_idle_worker(tmp_path):
    sharded, by_rows = _example("idle_worker.py", tmp_path)
    assert (kinds(sharded), by_rows["verdict"]) == ({"idle_workers": "warn"}, "pass")
    assert "3 shards from 120 files for 4 workers" in message(sharded, "idle_workers")
