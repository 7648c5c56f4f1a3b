"""The page in a real browser, the CSV file and the DataFrame."""

import csv
import re
import shlex
from itertools import product
from pathlib import Path

import pytest
from support import cell_of, chromium, needs_browser, record_of, save_run

import feedbench
from feedbench.actors.contracts.job import Job
from feedbench.analysis.report.commands import run_again
from feedbench.orchestrator.cli import parser

HOSTILE = '=cmd|"</script><img src=x onerror=document.title=1><a href="https://example.com">%{x}\x1b[2J.py:fn'


@pytest.fixture
def hostile():
    records = [
        record_of(cell_of(name), rate + 2 * repeat, repeat)
        for name, rate in ((HOSTILE, 900), ("hf", 10_000))
        for repeat in range(2)
    ]
    save_run("results/raw", [*records, record_of(cell_of("crashes"), 1, error=f"+{HOSTILE}", ranks=[])])


def test_names_and_errors_stay_text_in_a_spreadsheet_and_a_terminal(hostile, capsys):
    assert feedbench.main(["report", "--csv", "cells.csv"]) == 0
    assert "\x1b" not in capsys.readouterr().out
    with open("cells.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert (rows[0]["loader"], rows[2]["error"]) == (f"'{HOSTILE}", f"'+{HOSTILE}")
    frame = feedbench.load_results()
    assert frame.loader.tolist() == [HOSTILE, "hf", "crashes"]
    assert frame.samples_per_sec[1] == pytest.approx(float(rows[1]["samples_per_sec"])) == pytest.approx(10_001)


def test_the_command_on_the_page_is_the_same_job():
    job = Job.build(
        {"loader": ["ray", HOSTILE], "batch_size": [8, 9], "shuffle": False, "drop_last": True, "step": "sleep:2.5"}
    )
    typed = parser.parse(shlex.split(run_again("run", job.model_dump(exclude_none=True), ""))[1:])
    assert (
        Job.build({key: typed[key] for key in typed.keys() - {"command", "job", "json"}}).model_dump()
        == job.model_dump()
    )


def _open(browser):
    feedbench.report(html="page.html")
    browser.get(Path("page.html").resolve().as_uri())
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    assert len(browser.find_elements("css selector", ".chart .main-svg:first-child")) == 5


@needs_browser
@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_opens_offline_keeps_text_as_text_and_sorts(hostile, width):
    with chromium(width) as browser:
        _open(browser)
        assert browser.title.startswith("feedbench run")
        assert browser.find_elements("css selector", "img, svg a") == []
        assert "Use hf" in browser.find_element("css selector", "section").text
        assert "<img src=x" in browser.find_element("id", "findings").text

        def column(name):
            heading = browser.find_element("xpath", f"//th[button='{name}']")
            browser.execute_script("arguments[0].click()", heading)
            script = (
                "return [...arguments[0].closest('table').tBodies[0].rows].map(r => "
                "r.cells[arguments[0].cellIndex].textContent)"
            )
            return browser.execute_script(script, heading)

        assert column("samples/s") == ["10,001", "901", "-"]
        assert column("samples/s") == ["901", "10,001", "-"]


@needs_browser
def test_a_page_of_300_cells():
    grid = product("abcde", (4, 8, 16), range(5), (1, 2), ("text", "images"))
    save_run("results/raw", [record_of(cell_of(*axes), 100 + number, batches=4) for number, axes in enumerate(grid)])
    with chromium() as browser:
        _open(browser)
        assert len(browser.find_elements("css selector", "#cells tbody tr")) == 300
        browser.find_elements("css selector", "#view option")[-1].click()
        assert re.match(r"e-images-bs16-w4-ranks2", browser.find_element("css selector", "#cell option").text)
    assert Path("page.html").stat().st_size < 10**7


LONG = "some/deep/folder/of/loaders/planted_faults.py:every_rank_is_wrapped_twice"


@needs_browser
def test_faults_are_not_taken_for_winners_and_the_pickers_hold_on_a_phone():
    grid = product(("hf", "ray"), (8, 16), (1, 2), ("text", "images"), range(2))
    records = [
        record_of(cell_of(*axes[:3], dataset=axes[3]), 100 + n * (1 + axes[4]), axes[4]) for n, axes in enumerate(grid)
    ]
    records += [
        record_of(cell_of(LONG), 9000, twice=True),
        record_of(cell_of("boom"), 1, error="x", log="Traceback: here", ranks=[]),
    ]
    save_run("results/raw", records)
    with chromium(390) as browser:

        def labels(chart="throughput"):
            return [
                each.get_attribute("textContent")
                for each in browser.find_elements("css selector", f"#{chart} .annotation-text")
            ]

        def choose(picker, text):
            browser.find_element("xpath", f"//select[@id='{picker}']/option[starts-with(., '{text}')]").click()

        _open(browser)
        assert re.search(rf"boom \(crashed\); {LONG} \(failed the audit\)", browser.find_element("id", "faults").text)
        for chart in ("throughput", "stall", "steps"):
            shown = labels(chart)
            assert [label for label in shown if "batch" not in label] == ["ray", "hf", LONG, "boom"]
            assert [label[0] for label in shown if "audit" in label or "crashed" in label] == ["✗", "✗"]
            assert sum(label.startswith("★") and "recommended" in label for label in shown) == 1
        ticks = [each.text for each in browser.find_elements("css selector", "#steps .xtick")]
        assert len(set(ticks)) == len(ticks) > 1
        assert "Traceback: here" in browser.find_element("id", "findings").text
        assert "not checked for hf, ray" in browser.find_element("id", "findings").text

        browser.execute_script("document.querySelector('.scroll').scrollLeft = 999")
        assert 0 <= browser.find_element("css selector", "td.name").rect["x"] < 100
        browser.execute_script("arguments[0].click()", browser.find_element("css selector", "button:has(+ #command)"))
        assert browser.execute_script("return getSelection().toString()").startswith("feedbench run --epochs 2")

        choose("view", "images"), choose("loader", "hf"), choose("workers", "2")
        assert len(labels()) == 3
        browser.get("about:blank"), browser.back()
        chosen = browser.execute_script(
            "return ['view', 'cell'].map(id => document.getElementById(id).selectedOptions[0].text)"
        )
        assert f"-{chosen[0].partition(',')[0]}-" in chosen[1]
