"""Users' own loaders, through `audit` and from their tests."""

import json
import re
from pathlib import Path

import pytest
import torch
from support import by_function, cli, kinds, message, own
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

import feedbench


def audit(names, **settings):
    usual = {"samples": 240, "batch_size": 8, "ranks": 2, "num_workers": 2}
    return by_function(feedbench.audit(loader=[own(name) for name in names.split()], **usual | settings).cells)


def test_verdicts_and_resume():
    cells = audit("sound shares tuples unsplit uneven endless")
    assert [cell["verdict"] for cell in cells.values()] == ["pass", "pass", "pass", "fail", "fail", "fail"]
    assert re.search("Ranks 0 and 1 got .* Workers 0 and 1 of rank 0", message(cells["unsplit"], "duplicates"))
    assert (kinds(cells["uneven"])["uneven_ranks"], cells["uneven"]["epochs"][0]["batches"]) == ("fail", [20, 10])
    assert "does not seem to end" in message(cells["endless"], "duplicates")

    cells = audit("resumes forgets_its_restore cannot_save sound", check_resume=True)
    assert [kinds(cell) for cell in cells.values()] == [{}, {"resume_mismatch": "fail"}, {}, {}]
    assert ["resume_mismatch" in cell["checks_skipped"] for cell in cells.values()] == [False, False, True, True]


def test_exit_status_and_strict():
    arguments = "audit", "--samples", 240, "--batch-size", 8, "--num-workers", 0, "--json", "--loader"
    result = cli(*arguments, own("tuples"), "--id-key", 1, "--strict")
    assert (result.returncode, json.loads(result.stdout)["cells"][0]["verdict"]) == (0, "pass")
    Path("fixed.py").write_text("def make(ctx):\n    print('noise')\n    return [list(range(240))]")
    results = [cli(*arguments, "fixed:make", *more) for more in ([], ["--strict"], ["--samples", 241])]
    assert [(r.returncode, json.loads(r.stdout)["cells"][0]["verdict"]) for r in results] == [
        (0, "warn"),
        (1, "warn"),
        (1, "fail"),
    ]


DATASET = TensorDataset(torch.randn(100, 2), torch.arange(100))


def test_a_finished_loader_is_audited_as_it_is():
    assert feedbench.assert_delivery(DataLoader(DATASET, 8, shuffle=True, num_workers=2), id_key=1) == []
    careless = DataLoader(DATASET, 8, sampler=RandomSampler(DATASET, replacement=True))
    with pytest.raises(feedbench.DeliveryError, match=r"(?s)1 problem.*fail  duplicates \(replacement\)"):
        feedbench.assert_delivery(careless, id_key=1)
    with pytest.raises(AssertionError, match="Not checked: duplicates, missing"):
        feedbench.assert_delivery((torch.rand(8, 2) for _ in range(3)), strict=True)


def test_drop_last_only_warns_and_passes_the_gate_once_declared():
    loader = DataLoader(DATASET, 8, shuffle=True, drop_last=True)
    with pytest.raises(feedbench.DeliveryError, match=r"drop_last.*max_missing=4"):
        feedbench.assert_delivery(loader, strict=True)
    assert [finding.cause for finding in feedbench.assert_delivery(loader)] == ["drop_last"]
    warnings = feedbench.assert_delivery(feedbench.declare(loader, max_missing=4), strict=True)
    assert [(finding.kind, finding.severity) for finding in warnings] == [("missing", "warn")]


def test_a_function_is_audited_on_several_ranks_and_leaves_no_files():
    def make(ctx):
        return DataLoader(range(100), ctx.batch_size, shuffle=True)

    with pytest.raises(feedbench.DeliveryError, match="ranks_alike"):
        feedbench.assert_delivery(make, ranks=2)
    assert list(Path().iterdir()) == []
