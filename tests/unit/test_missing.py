"""What a run lacks, and when it is given up."""

from hypothesis import given
from hypothesis import strategies as st
from support import cell_of, record_of, save_run

import feedbench
from feedbench.analysis.stats.trials import summarise
from feedbench.analysis.stats.unfinished import CommonCause


def lost(cell, repeat):
    return record_of(cell, 1, repeat, error="the node was lost", unfinished=True, ranks=[], nodes=[])


def test_a_lost_repeat_does_not_fail_a_cell_and_an_unmeasured_rival_holds_back_the_advice():
    slow, fast = cell_of("slow"), cell_of("fast")
    measured = [record_of(slow, 100, repeat) for repeat in range(2)]
    results = feedbench.report(save_run("a", [*measured, lost(fast, 0)]))
    assert [(advice.loader, advice.text) for advice in results.advice] == [
        (
            None,
            f"No recommendation yet: {fast.name} must be measured first. So far the fastest is slow with 2 "
            f"workers: 100 samples/s.",
        )
    ]
    assert not any(cell["recommended"] for cell in results.cells)
    assert results.as_json()["missing"] == [
        {"cell": fast.name, "trials": 1, "cause": "the node was lost"},
        {"cell": fast.name, "trials": 1, "cause": "never ran"},
    ]
    twin = feedbench.report(save_run("b", [*measured, lost(fast, 0), record_of(fast, 900, 1)]))
    assert (twin.advice[0].loader, twin.cells[1]["status"], twin.cells[1]["marks"]) == ("fast", "ok", ["incomplete"])
    assert not feedbench.compare("b", "a").regressed


GRID = [cell_of(loader, size) for loader in "abc" for size in (8, 16, 32)]


@given(st.permutations(GRID * 2), st.sampled_from(["a", "b", "c", 8, 16, 32, None]))
def test_a_sweep_is_given_up_only_if_no_setting_escapes_the_cause(order, escapes):
    watch = CommonCause(GRID)
    fails = [escapes not in (cell.loader, cell.batch_size) for cell in order]
    errors = [f"rank {number % 2}: no GPU" if failed else None for number, failed in enumerate(fails)]
    trials = [summarise(record_of(cell, 1, batches=1, error=error)) for cell, error in zip(order, errors, strict=True)]
    assert any(map(watch.add, trials)) == (escapes is None)
