"""A secret reaches the loader, and nothing that is stored or shown."""

import json
import shutil
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli, own

import feedbench
from feedbench.actors.contracts.job import Job
from feedbench.actors.contracts.secrets import redact, secrets_in, without_secrets
from feedbench.orchestrator.cluster.capacity import Capacity
from feedbench.orchestrator.config.job_file import load_job
from feedbench.orchestrator.plan.plan import Plan

LEAKY = """
import json, torch
class Rows(torch.utils.data.Dataset):
    def __init__(self, options): self.options = options
    def __len__(self): return 8
    def __getitem__(self, index): raise PermissionError("x" * 975 + self.options["api_key"])
def in_a_worker(ctx):
    return torch.utils.data.DataLoader(Rows(ctx.options), num_workers=1)
def prints(ctx):
    print(ctx.options, json.dumps(ctx.options), *ctx.options["credentials"].values())
    raise OSError(f"refused {ctx.options['api_key']} for {ctx.options['url'].split(':')[2].split('@')[0]}")
"""
OPTIONS = {
    "api_key": "hush/1234567890+é",
    "credentials": {"login": "hush", "pem": "-----BEGIN-----\nhushhushhush\n-----END-----"},
    "url": "https://me:hush-in-a-url@host/x",
    "max_tokens": 5,
}


def test_what_a_loader_prints_or_raises_is_hidden_and_the_saved_job_does_not_run_without_it():
    Path("leaky.py").write_text(LEAKY)
    job = {"loader": ["leaky.py:prints", "leaky.py:in_a_worker"], "samples": 8, "options": OPTIONS}
    Path("mine.yaml").write_text(json.dumps(job))
    result = cli("audit", "mine.yaml", "--json")
    assert json.loads(result.stdout)["cells"][0]["error"].startswith("OSError: refused *** for ***")
    written = b"".join(path.read_bytes() for path in Path("results").rglob("*") if path.is_file())
    assert "hush" not in result.stdout + result.stderr + written.decode(errors="replace")
    assert b"max_tokens" in written

    saved = next(Path("results").rglob("job.yaml"))
    for file in (saved, shutil.copy(saved, "copy.yaml")):
        with pytest.raises(feedbench.UsageError, match=r"api_key holds \*\*\* where a secret was left out"):
            feedbench.audit(file)
    assert load_job(saved, {"options": OPTIONS}).options == OPTIONS


def test_stars_that_the_user_means_are_kept():
    Path("job.yaml").write_text("options: {separator: '***', pad_token: <pad>}")
    options = load_job("job.yaml", {}).options
    assert without_secrets(options) == options == {"separator": "***", "pad_token": "<pad>"}


@pytest.mark.parametrize(
    "text",
    [
        "options: {api_key: hush-1, api_key: hush-2}",
        "options: {api_key: hush, a: 2027-01-01}",
        "options: {api_key: *hush}",
        "options:\n  api_key: !hush",
        "options:\n  api_key: !hush!x",
    ],
)
def test_an_error_in_a_job_file_shows_no_secret(text):
    Path("job.yaml").write_text(text)
    with pytest.raises(feedbench.UsageError) as refusal:
        load_job("job.yaml", {})
    assert "hush" not in str(refusal.value)


def test_secret_options_reach_the_loader_but_not_the_record():
    options = {"api_key": "hush-hush", "url": "https://me:hush@host/x?sig=hush", "max_tokens": 5}
    job = Job.build({"loader": own("sound"), "samples": 9, "options": options})
    plan = Plan(job, "run", Capacity(8, 0, 1 << 36, 1))
    assert plan.spec(plan.cells[0], 0, False).options == options
    assert "hush" not in repr((plan.cells, plan.settings()))


@given(
    st.text(st.characters(exclude_categories=["Cs"], exclude_characters="*"), min_size=8),
    st.sampled_from(["api_key", "accessToken", "Authorization", "db-password"]),
    st.sampled_from([str, repr, json.dumps, quote]),
)
def test_no_spelling_of_a_secret_is_left(secret, name, spell):
    shown = redact(f"<{spell(secret)}>", secrets_in({"nested": [{name: secret}]}))
    assert shown.replace("'", "").replace('"', "") == "<***>"


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"db_pass": "hush", "pwd": "hush", "second_pass": 2}, {"db_pass": "***", "pwd": "***", "second_pass": 2}),
        ({"url": "postgres://me:hu/sh#x@db/t"}, {"url": "postgres://***@db/t"}),
        ({"url": "http://host:80/a@b"}, {"url": "http://host:80/a@b"}),
        ({"dsn": "host=db password=hush port=1"}, {"dsn": "host=db password=*** port=1"}),
        ({"dsn": "UID=me;PWD='hu sh';A=1"}, {"dsn": "UID=me;PWD='***';A=1"}),
    ],
)
def test_secrets_as_people_write_them(options, shown):
    assert without_secrets(options) == shown
    assert "hu" not in redact(str(options), secrets_in(options))
