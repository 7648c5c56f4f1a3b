"""Where `report --csv` and `--html` write."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import ROOT

import feedbench

RESULTS = ROOT / "tests/stored/v1/results"


@pytest.fixture
def table():
    feedbench.report(RESULTS, csv="plain.csv")
    return Path("plain.csv").read_bytes()


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_stays_and_its_file_keeps_its_mode(table, link):
    Path("real").write_text("old")
    os.chmod("real", 0o640)
    link("real", "link")
    feedbench.report(RESULTS, csv="link")
    assert (Path("real").read_bytes(), os.stat("real").st_mode & 0o777) == (table, 0o640)
    assert os.path.samefile("link", "real")


def test_a_link_to_nothing_gets_its_file():
    os.symlink("real", "link")
    feedbench.report(RESULTS, html="link")
    assert (os.readlink("link"), "<html" in Path("real").read_text()) == ("real", True)


def test_a_pipe_stays_a_pipe(table):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        feedbench.report(RESULTS, csv="pipe")
        assert (pipe.read(), Path("pipe").is_fifo()) == (table, True)


def test_standard_output_is_appended_to(table):
    Path("log").write_text("earlier\n")
    os.symlink("/proc/self/fd/1", "stdout")  # as /dev/stdout is, which a fault here would replace
    with open("log", "a") as log:
        subprocess.run(["feedbench", "report", RESULTS, "--csv", "stdout"], stdout=log, check=True)
    assert Path("log").read_bytes().startswith(b"earlier\n" + table)


def test_a_folder_is_refused():
    os.mkdir("folder")
    with pytest.raises(feedbench.UsageError, match="cannot write folder: Is a directory"):
        feedbench.report(RESULTS, csv="folder")


def test_neither_a_record_nor_the_other_file_is_overwritten():
    shutil.copytree(RESULTS, "results")
    record = next(Path("results").rglob("run.json"))
    os.symlink(record, "link.csv")
    before = record.read_bytes()
    for target in (record, "link.csv"):
        with pytest.raises(feedbench.UsageError, match="part of the run's record"):
            feedbench.report("results", csv=target)
    with pytest.raises(feedbench.UsageError, match="both name"):
        feedbench.report("results", csv="out", html="./out")
    assert record.read_bytes() == before


def test_a_uri_that_lost_a_slash_is_no_local_folder():
    with pytest.raises(feedbench.UsageError, match="begins with s3:/, and not s3://"):
        feedbench.report(RESULTS, csv=Path("s3://bucket/out.csv"))
