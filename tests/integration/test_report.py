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
    from feedbench.analysis.report.page import command_line

    job = Job.build(
        {"loader": ["ray", HOSTILE], "batch_size": [8, 9], "shuffle": False, "drop_last": True, "step": "sleep:2.5"}
    )
    typed = parser.parse(shlex.split(command_line("run", job.model_dump(exclude_none=True)))[1:])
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
