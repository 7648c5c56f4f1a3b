import os
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Set before any library reads them: no test may reach beyond this machine, or touch the user's own files.
_HOME = tempfile.TemporaryDirectory(prefix="feedbench-tests-")
Path(_HOME.name, "ray_bootstrap_config.yaml").write_text("{}")  # without it Ray's dashboard asks the clouds who it is
for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_ADDRESS", "HF_TOKEN", "FEEDBENCH_"))]:
    del os.environ[name]
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of the many processes would compile feedbench anew
os.environ.update(
    HOME=_HOME.name,
    HF_HOME=f"{_HOME.name}/huggingface",
    HF_HUB_OFFLINE="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    AWS_EC2_METADATA_DISABLED="true",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    PATH=f"{Path(sys.executable).parent}:{Path(__file__).parents[1] / '.tools/bin'}:{os.environ['PATH']}",
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="module")
def ray_here():
    """One embedded Ray for a module's tests, which the Python calls then share."""
    from feedbench.orchestrator.cluster import connection

    with connection.connect():
        yield


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    from feedbench.actors.prepare.sample import write_tokenizer

    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return str(folder)


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory, tokenizer):
    """All four modalities in all formats: 211 samples, a prime, in 12 shards. Each payload tells its own id."""
    from support import colour_of, image_bytes, tasks_in_this_process, write_jsonl

    import feedbench
    from feedbench.actors.contracts.names import SHARDED_FORMATS

    root = tmp_path_factory.mktemp("data")
    write_jsonl(root / "docs.jsonl", [f"document {n} " + "ba ke " * (n % 9) for n in range(211)])
    write_jsonl(root / "rows.jsonl", [{"tokens": [n] * 16} for n in range(211)])
    for n in range(211):
        path = root / "pictures" / f"class{n // 100}" / f"{n:03d}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(image_bytes("PNG", colour=colour_of(n)))
        path.with_suffix(".txt").write_text(f"document {n} ")
    inputs = {"text": "docs.jsonl", "tokens": "rows.jsonl", "images": "pictures", "image+text": "pictures"}
    more = {"pictures": ["files"], "rows.jsonl": ["memmap"]}
    with tasks_in_this_process():
        for modality, name in inputs.items():
            feedbench.prepare(
                modality=modality,
                input=root / name,
                output_dir=root / "out",
                shards=12,
                formats=[*SHARDED_FORMATS, "array_record", *more.get(name, ())],
                tokenizer=tokenizer,
                seq_len=16,
                shuffle=False,
            )
    return root / "out"
