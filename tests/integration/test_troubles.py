"""What the audit says of loaders with no ids, in processes of their own."""

import json
import subprocess
from pathlib import Path

import pytest
from support import by_function, causes, message, own

import feedbench

SHAPE = {"batch_size": 8, "ranks": 2, "num_workers": 2, "stall_timeout": 60}


def audit(names, **settings):
    return feedbench.audit(loader=[own(name, "troubles") for name in names.split()], **SHAPE | settings).cells


def notes(cell):
    return " ".join(cell["notes"])


def test_a_loader_that_asks_for_no_data_brings_its_own_and_its_length_is_seen_unless_it_is_a_share():
    names = (
        "pairs own_share share_split_again made_up_on_each_rank held_out_by_the_global_seed starts_its_workers_at_once"
    )
    pairs, share, again, made_up, held_out, at_once = audit(names)
    assert (held_out["verdict"], at_once["verdict"], at_once["identified_by"]) == ("fail", "pass", "indices")
    assert not Path("data-output").exists()
    assert [pairs[key] for key in ("dataset", "verdict", "samples", "identified_by")] == ["own", "pass", 256, "indices"]
    assert "only because feedbench called sampler.set_epoch(n)" in notes(pairs)
    assert (share["verdict"], share["notes"], again["verdict"]) == ("unchecked", [], "unchecked")
    assert "give --samples" in share["skipped_because"]["missing"]
    assert made_up["verdict"] == "pass" and "differs between the ranks" in notes(made_up)
    share, again = audit("own_share share_split_again", samples=256)
    assert (share["verdict"], share["identified_by"], causes(again)) == ("pass", "contents", {"split_twice"})


def test_seeds_contents_and_memory():
    expected = {
        "split_by_the_global_seed": {"seeds_differ"},
        "split_after_seeding": set(),
        "splits_for_more_ranks": {"too_many_replicas"},
        "jitters": set(),
        "jitters_alike_on_all_ranks": {"seeds_alike"},
        "jitters_by_index": set(),
        "shares_a_file": {"shared_file"},
        "reads_at_offsets": set(),
        "reads_a_list": {"copied_by_workers"},
        "reads_an_array": set(),
        "leaks": {"grows_each_epoch"},
    }
    cells = by_function(audit(" ".join(expected), samples=256))
    assert {name: causes(cell) for name, cell in cells.items()} == expected
    assert "seeds all ranks alike before it builds" in notes(cells["split_by_the_global_seed"])
    assert "must also give each rank a seed of its own" in notes(cells["jitters"])
    assert "seed" not in notes(cells["jitters_by_index"])
    assert message(cells["jitters_alike_on_all_ranks"], "same_randomness").startswith("The ranks draw the same")


def test_each_way_to_resume_wrongly_gets_its_cause():
    faults = "save_fails restore_fails place_not_saved second_restore epoch_not_saved state_ahead state_behind"
    faults = [*faults.split(), "next_epoch_short", "epoch_repeated", "order_differs", "shape_changed"]
    options = {"fault": ["none", "set_epoch_clears_the_place", *faults]}
    sound, cleared, *cells = audit("counting", samples=256, check_resume=True, options=options)
    assert [(cell["verdict"], "did not call set_epoch()" in notes(cell)) for cell in (sound, cleared)] == [
        ("pass", False),
        ("pass", True),
    ]
    assert [causes(cell) for cell in cells] == [{fault} for fault in faults]
    (cell,) = audit("counting", samples=256, check_resume=True, ranks=1, options={"fault": "order_not_saved"})
    assert causes(cell) == {"order_not_saved"}


def test_torchdata_needs_the_epoch_from_the_loop_and_repeats_samples_on_fewer_ranks():
    alone, on_two = audit("stateful", check_resume=True, ranks=[1, 2])
    assert alone["verdict"] == "pass" and "first called set_epoch() on the sampler." in notes(alone)
    assert causes(on_two) == {"shape_changed"}
    assert "--ranks 1 --batch-size 16" in message(on_two, "resume_mismatch")


def test_an_endless_stream_is_resumed_as_far_as_it_is_read():
    settings = {"max_batches": 12, "check_resume": True, "shuffle": False, "options": {"keeps": [1, 0]}}
    assert [causes(cell) for cell in audit("endless", **settings)] == [set(), {"place_not_saved"}]


def test_a_strict_audit_needs_its_checks_made():
    settings = {"strict": True, **SHAPE}
    with pytest.raises(feedbench.DeliveryError, match=r"Not checked: missing .*--samples"):
        feedbench.assert_delivery(own("own_share", "troubles"), **settings)
    with pytest.raises(feedbench.DeliveryError, match=r"Not checked: resume_mismatch .*no state_dict"):
        feedbench.assert_delivery(own("pairs", "troubles"), check_resume=True, **settings)


@pytest.mark.skipif(subprocess.call(["unshare", "--mount", "true"]) != 0, reason="it takes a mount namespace")
def test_a_small_dev_shm_is_named_with_the_size_that_is_enough():
    def error_with(megabytes):
        command = f"feedbench audit --loader {own('large_batches', 'troubles')} --batch-size 16 --num-workers 2 --json"
        mounted = f"mount -t tmpfs -o size={megabytes}m tmpfs /dev/shm && {command} --stall-timeout 10"
        result = subprocess.run(["unshare", "--mount", "sh", "-c", mounted], capture_output=True, timeout=120)
        return json.loads(result.stdout)["cells"][0]["error"]

    error = error_with(6)
    assert "/dev/shm has 6 MB" in error and "needs about 48 MB" in error and "--shm-size=1g" in error
    assert error_with(50) is None


def test_a_pass_that_rests_on_the_limit_on_threads_says_so():
    shape = {"batch_size": 8, "num_workers": 1, "samples": 64, "options": {"threads": [4, 1]}}
    cells = feedbench.audit(loader=own("threads_in_workers", "troubles"), **shape).cells
    said = [(cell["verdict"], any("OMP_NUM_THREADS=1" in note for note in cell["notes"])) for cell in cells]
    assert said == [("pass", True), ("pass", False)]
