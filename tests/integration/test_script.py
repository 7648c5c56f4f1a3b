"""`--script`: the loader that a user's script builds."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, SCRIPTS, causes, cli

import feedbench
from benchmarks.watch import with_lines
from feedbench.actors.prepare import sample

LOOPS, PHOTOS = SCRIPTS / "loops.py", ROOT / "benchmarks/scripts/photos.py"


def test_a_script_for_gpus_is_audited_on_three_ranks_and_is_never_unwound():
    result = cli("audit", "--script", f"{LOOPS} for_gpus unsplit --api-key hunter2", "--ranks", 3)
    (unsplit,) = feedbench.report().cells
    assert (result.returncode, causes(unsplit)) == (1, {"ranks_alike"})
    assert not any(b"hunter2" in path.read_bytes() for path in Path("results").rglob("*") if path.is_file())
    results = feedbench.audit(script=f"{LOOPS} for_gpus split", ranks=2, batch_size=[8, 32], num_workers=0)
    assert [(cell["verdict"], cell["epochs"][0]["batches"]) for cell in results.cells] == [
        ("pass", [8, 8]),
        ("pass", [2, 2]),
    ]
    assert any("set-up code runs again in each trial" in note for note in results.notes)
    assert not Path("checkpoint").exists()


def test_a_script_that_trains_with_no_loader_is_stopped():
    with pytest.raises(feedbench.UsageError, match="began to train, and no loader was seen"):
        feedbench.audit(script=f"{LOOPS} no_loader")
    assert not Path("checkpoint").exists()


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("torchrun train.py", "starts the ranks"),
        ("none.py", "no file"),
        ("'a", "split into words"),
        (f"{LOOPS} ARGS", "Fill"),
    ],
)
def test_what_is_no_script(script, said):
    with pytest.raises(feedbench.UsageError, match=said):
        feedbench.audit(script=script)


@pytest.mark.long
@pytest.mark.parametrize("framework", ["trainer", "accelerate", "lightning"])
def test_a_frameworks_loader_at_another_batch_size(framework):
    (cell,) = feedbench.audit(script=f"{SCRIPTS}/frameworks.py {framework}", ranks=2, batch_size=16).cells
    assert [(epoch["unique"], epoch["batches"]) for epoch in cell["epochs"]] == [(128, [4, 4])] * 2
    assert causes(cell) <= {"seeds_alike"}


@pytest.mark.long
@pytest.mark.parametrize("library", ["torchdata", "webdataset", "streaming", "litdata"])
def test_a_librarys_loader_with_other_settings(library, data_dir):
    script = f"{SCRIPTS}/libraries.py {data_dir}/text {library}"
    (cell,) = feedbench.audit(script=script, batch_size=16, num_workers=1, samples=211).cells
    assert [(epoch["unique"], epoch["batches"]) for epoch in cell["epochs"]] == [(211, [14])] * 2


@pytest.fixture
def photos():
    for number in range(96):
        (path := Path(f"photos/{number % 3}/{number}.jpg")).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(sample.picture(number, 375, 500))
    return f"{PHOTOS} --data photos"


@pytest.mark.long
def test_tune_gives_lines_that_run_as_they_stand(photos):
    results = feedbench.tune(
        script=photos, step="sleep:5", num_workers=1, options={"prefetch_factor": 2}, time_budget=120
    )
    (advice,) = results.advice
    assert {each["setting"]: each["gain"] for each in advice.changes}["transform"] > 1.3
    Path("edited.py").write_text(with_lines(PHOTOS.read_text(), advice.lines))
    output = subprocess.check_output([sys.executable, "edited.py", "--data", "photos"], text=True)
    assert "(32, 3, 224, 224) torch.float32" in output


@pytest.mark.long
def test_built_in_loaders_do_the_scripts_transform_and_are_ranked_with_it(photos):
    feedbench.prepare(modality="images", input="photos", formats=["webdataset"], shards=2)
    results = feedbench.run(script=photos, loader="webdataset", step="none", epochs=2, repeats=1, min_shuffle_score=0)
    assert [(cell["error"], bool(cell["place"]), cell["batch_size"]) for cell in results.cells] == [
        (None, True, 32)
    ] * 2
