"""Real tokens and padding: how they are counted, and ranked by."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import cell_of, record_of, save_run
from torch.utils.data import DataLoader

import feedbench
from feedbench import transforms
from feedbench.actors.contracts.observed import Tokens
from feedbench.actors.measure.loop import Loop
from feedbench.actors.probe.probe import Probe
from feedbench.actors.probe.tokens import TokenCount
from feedbench.analysis.stats.tokens import token_figures


def counted(batch):
    (count := TokenCount()).add(batch, 0)
    return count.fields() and (count.real, count.positions)


@given(st.lists(st.integers(1, 30), min_size=2, max_size=9), st.sampled_from([0, 50256]), st.booleans())
def test_padding_is_found_with_or_without_a_mask(lengths, pad, on_the_left):
    mask = torch.arange(32) < torch.tensor(lengths)[:, None]
    tokens = torch.where(mask, torch.arange(1, 1 + mask.numel()).reshape(mask.shape), pad)
    tokens, mask = (tokens.flip(1), mask.flip(1)) if on_the_left else (tokens, mask)
    batches = (
        {"input_ids": tokens, "attention_mask": mask.long()},
        {"input_ids": tokens},
        (tokens, mask),
        tokens.numpy(),
    )
    batches += (tokens, ~mask), {"chosen_input_ids": tokens, "chosen_attention_mask": mask}
    batches += () if on_the_left else ({"tokens": tokens.T},)
    assert set(map(counted, batches)) == {(sum(lengths), mask.numel())}


def test_packed_tokens_have_no_padding_and_other_batches_no_tokens():
    assert counted({"input_ids": torch.arange(64).reshape(4, 16)}) == (64, 64)
    assert counted({"input_ids": torch.zeros(4, 16, dtype=torch.long)}) == (64, 64)
    others = (
        (torch.zeros(4, 3, 8, 8), torch.arange(32).reshape(4, 8)),
        torch.arange(9),
        {"x": torch.arange(64).reshape(4, 16)},
        [],
    )
    assert set(map(counted, others)) == {None}


def test_a_packed_batchs_tokens_are_shared_among_its_samples():
    loader = DataLoader(range(64), 16, collate_fn=lambda rows: {"input_ids": torch.arange(640)[None]})
    epoch = Loop(Probe("id"), None).epoch(loader, 0)
    assert token_figures([epoch], epoch.samples)["tokens_per_sec"] == 4 * 640


def with_tokens(record, real):
    epochs = [
        each.model_copy(update={"tokens": Tokens(batches=1, real=8 * real, positions=1600)})
        for each in record.ranks[0].epochs
    ]
    return record.model_copy(update={"ranks": [record.ranks[0].model_copy(update={"epochs": epochs})]})


@pytest.mark.parametrize(
    ("real", "winner", "unit"), [(197, "b.py:packs", "real tokens/s"), (74, "a.py:pads", "samples/s")]
)
def test_text_is_ranked_by_real_tokens_where_padding_differs(real, winner, unit):
    rows = [(cell_of("a.py:pads"), 1200, 74), (cell_of("b.py:packs"), 1000, real)]
    save_run("out", [with_tokens(record_of(cell, rate + n, n), each) for cell, rate, each in rows for n in range(3)])
    results = feedbench.report("out")
    assert (results.advice[0].loader, unit in results.advice[0].text) == (winner, True)
    assert [cell["loader"] for cell in results.cells if cell["place"] == 1] == [winner]
    assert (results.cells[0]["padding_pct"], results.cells[0]["tokens_per_sec"]) == pytest.approx((63, 1201 * 74))


def test_padding_to_the_longest_keeps_every_token(data_dir):
    samples = [{"id": n, "text": "word " * n} for n in (2, 9, 4)]
    fixed, longest = (transforms.shared(f"{data_dir}/text", 64, padding) for padding in ("fixed", "longest"))
    whole, columns = (
        fixed.transform_and_collate(samples),
        {"id": np.array([2, 9, 4]), "text": [s["text"] for s in samples]},
    )
    for batch in longest.transform_and_collate(samples), longest.tensors(longest.arrays(columns)):
        width = batch["input_ids"].shape[1]
        assert width == whole["attention_mask"].sum(1).max() < 64
        assert torch.equal(batch["input_ids"], whole["input_ids"][:, :width])


def test_a_loader_whose_tokens_are_not_seen_is_named():
    save_run("out", [with_tokens(record_of(cell_of("a.py:seen"), 1000), 74), record_of(cell_of("b.py:unseen"), 900)])
    assert feedbench.report("out").notes == [
        "No tokens were found in the batches of b.py:unseen, so all are ranked by samples."
    ]
