"""Bad and odd input, job files and the dry run."""

import inspect
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, own

import feedbench
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.job import Job
from feedbench.orchestrator.cli import parser
from feedbench.orchestrator.cluster.capacity import Capacity
from feedbench.orchestrator.config.job_file import load_job
from feedbench.orchestrator.plan.plan import Plan


@pytest.fixture
def main(capsys):
    def call(line):
        status = feedbench.main(shlex.split(line))
        return status, *capsys.readouterr()

    return call


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("run --loader webdatset", "Did you mean 'webdataset'?"),
        ("run --loader absent.py:make", "there is no file absent.py"),
        ("run --loader absent.module:make", "there is no module"),
        (f"run --loader {own('absent')}", "has no 'absent'. It defines"),
        ("run --loader broken.py:make", "broken.py, line 1"),
        ("run --dataset video", "Choose from text, tokens"),
        ("run --batch-size 0", "batch_size = 0"),
        ("run --step sleep", "sleep:MS"),
        ("run --data-dir absent", "has no prepared text data"),
        ("run --ranks 5000", "Lower --ranks"),
        ("run --num-workers 5000", "Lower --num-workers"),
        ("audit --ranks 500 --num-workers 500", "processes"),
        ("run --samples 10 --loader ray", "reads prepared data"),
        (f"run --samples 10 --loader {own('sound')} --step train", "needs a model"),
        ("run --model resnet18", "does not take text"),
        ("run --output-dir broken.py/x", "cannot write to --output-dir"),
        ("run --resume", "holds no run"),
        ("run absent.yaml", "cannot read the job file"),
        ("run typo.yaml", "typo.yaml: unknown setting 'batchsize'. Did you mean 'batch_size'?"),
        ("run twice.yaml", "twice.yaml, line 2"),
        ("run option.yaml", "Did you mean 'shuffle_buffer'?"),
        ("run value.yaml", "streaming: shuffle_algo = 'best'"),
        ("run deep.yaml", "deep.yaml, line 1: nested more than 30 deep"),
        ("run chain.yaml", "nested more than 30 deep"),
        ("run loop.yaml", "nested more than 30 deep"),
        ("run bomb.yaml", "limit of 2 MiB, counting its aliases"),
        ("run merges.yaml", "limit of 2 MiB, counting its aliases"),
        ("run /dev/zero", "limit of 2 MiB"),
        ("run date.yaml", "not valid YAML"),
        (f"audit --loader {own('sound')} --samples {10**20}", "should be less than or equal to"),
        (f"run --batch-size {10**14}", "should be less than or equal to"),
        (f"run --step sleep:{10**20}", "3,600,000 ms at most"),
        (f"prepare --limit {10**20}", "should be less than or equal to"),
        ("prepare --input absent.jsonl", "no such file"),
        ("prepare --shards 2 --shard-size 2", "not both"),
        ("prepare --input a.jsonl --tokenizer ./absent", "no such file"),
        ("report", "holds no run"),
        ("compare a b", "holds no run"),
        ("audit --loader __main__:make --samples 8", "there is no module __main__"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(main, line, expected):
    files = {
        "broken.py": "def make(:",
        "a.jsonl": '{"text": "a"}',
        "typo.yaml": "batchsize: 8",
        "twice.yaml": "epochs: 1\nepochs: 2",
        "deep.yaml": "options: " + "[" * 100_000,
        "chain.yaml": "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)),
        "loop.yaml": "options: &a {x: *a}",
        "bomb.yaml": "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
        "merges.yaml": "a0: &a0 {x: 1}\n"
        + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12)),
        "date.yaml": "seed: 2027-13-45",
        "option.yaml": "options: {shufle_buffer: 8}",
        "value.yaml": "options: {streaming: {shuffle_algo: best}}",
    }
    for name, content in files.items():
        Path(name).write_text(content)
    status, out, err = main(line)
    assert (status, out, err.count("error:")) == (2, "", 1)
    assert expected in err


def test_aliases_within_the_limits_work(main):
    Path("job.yaml").write_text(
        "options:\n  webdataset: &both {shuffle_buffer: [1, 2]}\n  hf: {<<: *both}\nloader: [webdataset, hf]"
    )
    out = main("run job.yaml --dry-run --epochs 3")[1]
    assert "4 cells x 3 repeats = 12 trials of 3 epochs" in out


def test_each_setting_is_a_flag_and_a_parameter(capsys):
    for command in ("prepare", "run", "audit", "tune", "doctor"):
        parameters = inspect.signature(getattr(feedbench, command)).parameters
        flags = parser.parse([command]).keys() - {"command", "json", "dry_run"}
        assert flags == parameters.keys() - {"options"}
    assert str(inspect.signature(feedbench.audit).parameters["epochs"]) == "epochs: int | None = 2"
    assert str(inspect.signature(feedbench.run).parameters["ranks"]) == "ranks: int | list[int] | None = None"
    with pytest.raises(SystemExit):
        parser.parse(["run", "--help"])
    assert "webdataset, streaming, ray" in capsys.readouterr().out


def test_input_in_the_data_folder_is_never_replaced_by_the_sample(main):
    Path("data").mkdir()
    Path("data/a.jsonl").touch()
    assert "Run: feedbench prepare" in main("run")[2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_a_job_file_and_python_build_the_same_job(main, encoding):
    text = (
        "loader: ray  # just one\r\nbatch-size: 32 64\r\nstep: sleep:20\r\nno-shuffle: true\r\nepochs: "
        "9\r\nmax_batches:\r\n"
    )
    Path("job.yaml").write_bytes(text.encode(encoding))
    from_file = main("run job.yaml --epochs 2 --dry-run --json")[1]
    assert (
        from_file
        == main("run --loader ray --batch-size 32 64 --step sleep:20 --no-shuffle --epochs 2 --dry-run --json")[1]
    )
    from_python = Job.build(
        {"loader": "ray", "batch_size": (32, 64), "step": "sleep:20", "shuffle": False, "epochs": 2}
    )
    assert load_job("job.yaml", {"epochs": 2}) == from_python
    assert not Path("results").exists()


def test_all_is_every_loader_on_every_prepared_data_set(main, data_dir):
    document = json.loads(main(f"run --all --dry-run --json --data-dir {data_dir}")[1])
    assert (len(document["cells"]), document["trials"]) == ((9 * 4 + 2 + 1) * 3,) * 2


def test_the_dry_run_says_how_many_shards_would_do(main, data_dir):
    out = main(f"run --dry-run --dataset text --ranks 2 --num-workers 8 --data-dir {data_dir}")[1]
    assert "webdataset-text-bs64-w8-ranks2" in out
    assert "12 shards for 16 readers" in out


@pytest.mark.parametrize("file", sorted((ROOT / "jobs").glob("*.yaml")), ids=lambda file: file.name)
def test_the_example_job_files_plan(file, data_dir, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert Plan(load_job(file, {"data_dir": data_dir}), "run", Capacity(64, 8, 1 << 39, most_nodes=2)).cells


def test_ranks_are_spread_evenly_over_the_fewest_nodes():
    gpus = Capacity(cpus=8, gpus=4, memory_bytes=1 << 36, most_nodes=3)
    assert [gpus.nodes_for(ranks) for ranks in (1, 4, 6, 8, 9, 12)] == [1, 1, 2, 2, 3, 3]
    for ranks in (7, 16):
        with pytest.raises(UsageError, match="would wait forever"):
            gpus.nodes_for(ranks)
    plan = Plan(Job.build({"loader": "ray"}), "run", gpus)
    assert [(cell.ranks, cell.num_workers) for cell in plan.cells] == [(4, 2)]


def test_repeats_are_interleaved_in_shuffled_order():
    plan = Plan(Job.build({"batch_size": [1, 2, 3, 4], "repeats": 3}), "run", Capacity(8, 0, 1 << 36, 1))
    rounds = [[cell.name for cell, repeat in plan.order()[start : start + 12]] for start in (0, 12, 24)]
    assert len({tuple(names) for names in rounds}) == 3
    assert {frozenset(names) for names in rounds} == {frozenset(cell.name for cell in plan.cells)}


def _imported_by(statement, *unwanted):
    script = f"import sys\n{statement}\nprint(*(set({unwanted}) & set(sys.modules)), file=sys.stderr)"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr.split()


def test_commands_import_only_what_they_need():
    ours = "feedbench.orchestrator"
    assert _imported_by(f"import {ours}.cli.commands, {ours}.api", "torch", "ray") == []
    assert (
        _imported_by(f"import {ours}.cli.commands, {ours}.doctor.checkup", "ray", "braceexpand", "ruamel", "pyarrow")
        == []
    )
    assert _imported_by(f"import {ours}.cli.parser", "numpy", "rich", "fsspec") == []


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("analysis", r"torch|ray|feedbench\.(orchestrator|actors\.(?!contracts))"),
        ("actors", r"feedbench\.(orchestrator|analysis)"),
        ("actors/contracts", r"ray|feedbench\.actors\.(?!contracts|compat)"),
        ("feedbench", "unittest"),
    ],
)
def test_imports_point_one_way(folder, forbidden):
    files = [Path(parent, name) for parent, _, names in os.walk(ROOT / folder, followlinks=True) for name in names]
    pattern = re.compile(rf"^\s*(from|import) ({forbidden})\b", re.MULTILINE)
    assert [file.name for file in files if file.suffix == ".py" and pattern.search(file.read_text())] == []


def test_a_library_that_is_installed_apart_gets_its_command(monkeypatch, data_dir):
    monkeypatch.setattr("feedbench.actors.loaders.find_spec", lambda name: None)
    with pytest.raises(feedbench.UsageError, match="pip install --no-deps 'mosaicml-streaming"):
        feedbench.audit(loader="streaming", data_dir=data_dir)
    with pytest.raises(feedbench.UsageError, match=r"pip install 'spdl-core"):
        feedbench.audit(loader="spdl", data_dir=data_dir)
    with pytest.raises(feedbench.UsageError, match=r"pip install 'grain.*array-record"):
        feedbench.prepare(formats="array_record")
