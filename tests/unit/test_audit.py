"""The audit as a pure function: planted faults are found, and a clean delivery is never blamed."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support import epoch_of, rank_of

from feedbench.analysis.audit.audit import audit

LABELS = {
    "row numbers": lambda ids: ids,
    "from one": lambda ids: ids + 1,
    "with gaps": lambda ids: ids + ids // 20,
    "hashes": lambda ids: ids * 2654435761 % (1 << 40) - (1 << 39),
    "keys": lambda ids: np.array([b"img_%d.jpg" % n for n in ids], np.bytes_),
    "words": lambda ids: np.array([b"%x-a" % (n * 7919) for n in ids], np.bytes_),
}


@dataclass
class Delivery:
    """Batches of ids by epoch and rank."""

    epochs: list
    samples: int
    workers: int
    label: str

    def audit(self, declared=(), **facts):
        def epoch(batches):
            usual = {"workers": self.workers, "declared": len(batches)}
            return epoch_of([LABELS[self.label](batch) for batch in batches], **usual | facts)

        by_rank = zip(*self.epochs, strict=True)
        ranks = [rank_of([epoch(b) for b in epochs], rank, **dict(declared)) for rank, epochs in enumerate(by_rank)]
        return audit(ranks, self.samples, own_data=self.label != "row numbers")

    def found(self, declared=(), **facts):
        return {finding.kind: finding.severity for finding in self.audit(declared, **facts).findings}


@st.composite
def deliveries(draw):
    ranks, size, workers = draw(st.integers(1, 4)), draw(st.integers(3, 9)), draw(st.integers(0, 4))
    each = size * draw(st.integers(5, 12)) + draw(st.integers(0, size - 1))
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    orders = [rng.permutation(ranks * each).reshape(ranks, each) for _ in range(2)]
    epochs = [[np.split(mine, range(size, each, size)) for mine in order] for order in orders]
    return Delivery(epochs, ranks * each, workers, draw(st.sampled_from(list(LABELS))))


@given(deliveries())
def test_a_clean_delivery_is_never_blamed(delivery):
    result = delivery.audit({"shuffles": True})
    assert (result.verdict, result.findings) == ("pass", [])
    assert {(e.unique, e.duplicates, e.missing) for e in result.epochs} == {(delivery.samples, 0, 0)}


@given(deliveries(), st.integers(0, 1))
def test_a_sample_in_place_of_another_is_a_duplicate_and_a_loss(delivery, epoch):
    ranks = delivery.epochs[epoch]
    ranks[-1][2][0] = ranks[0][0][0]
    assert delivery.found() == {"duplicates": "fail", "missing": "fail"}
    assert delivery.found({"max_missing": 1, "max_duplicates": 1}) == {"duplicates": "warn", "missing": "warn"}
    counts = delivery.audit().epochs[epoch]
    assert (counts.duplicates, counts.missing, counts.unique) == (1, 1, delivery.samples - 1)


@given(deliveries())
def test_a_lost_batch_is_missing_and_leaves_the_ranks_uneven(delivery):
    del delivery.epochs[1][0][0]
    assert delivery.found() == {"missing": "fail"} | ({"uneven_ranks": "fail"} if len(delivery.epochs[0]) > 1 else {})


@given(deliveries())
def test_an_extra_id_is_unknown(delivery):
    for epoch in delivery.epochs:
        epoch[0][-1] = np.append(epoch[0][-1], 10 * delivery.samples)
    assert delivery.found()["unknown_ids"] == "fail"
    assert not {"missing", "duplicates"} & delivery.found().keys()


@given(deliveries())
def test_the_same_order_twice_is_judged_by_what_was_declared(delivery):
    delivery.epochs[1] = delivery.epochs[0]
    found = [delivery.found({"shuffles": declared}) for declared in (True, None, False)]
    assert found == [{"same_order": "fail"}, {"same_order": "warn"}, {}]


@given(deliveries())
def test_an_epoch_that_was_cut_is_not_blamed_for_the_rest(delivery):
    delivery.epochs = [[batches[:4] for batches in epoch] for epoch in delivery.epochs]
    result = delivery.audit(declared=(), stopped="max_batches", declared_batches=1000)
    assert (result.findings, result.epochs[0].missing) == ([], None)
    assert {"missing", "len_mismatch"} <= result.skipped.keys()


@given(deliveries())
def test_faults_that_need_no_ids_are_found_without_them(delivery):
    assume(delivery.workers)
    assert (delivery.audit(ids=None).verdict, delivery.found(ids=None)) == ("unchecked", {})
    assert delivery.found(ids=None, declared_batches=2) == {"len_mismatch": "warn"}
    assert delivery.found(ids=None, worker_batches=[9, 0]) == {"idle_workers": "warn"}
    first, second, *rest = delivery.epochs[0][0]
    delivery.epochs[0][0] = [first[1:], second[1:], *rest]
    assert delivery.found(ids=None) == {"missing": "fail", "short_batches": "warn"}


def test_findings_give_counts_ids_ranks_and_workers():
    ranks = [rank_of([epoch_of([[0, 1], [2, 3]], 2, declared=1)]), rank_of([epoch_of([[4, 5], [6, 0]], 2)], 1)]
    said = {finding.kind: finding.message for finding in audit(ranks, 8, own_data=False).findings}
    assert (
        "1 sample of the 8 in epoch 0 came again (id 0), from rank 0 (worker 0), rank 1 (worker 1)"
        in said["duplicates"]
    )
    assert "1 of 8 samples never came in epoch 0 (id 7)" in said["missing"]
    assert "stops at len() loses the last 1 batch, 2 of this rank's 4 samples" in said["len_mismatch"]


def test_few_ids_of_a_huge_data_set_are_counted_without_its_size_in_memory():
    result = audit([rank_of([epoch_of([[5, 10**12 - 1], [5, -1]], stopped="max_batches")])], 10**12, own_data=False)
    assert [finding.kind for finding in result.findings] == ["duplicates", "unknown_ids"]


@pytest.mark.parametrize(("samples", "size"), [(400, 8), (10_000, 64), (100_000, 4), (64_000, 1000)])
def test_the_shuffle_score_runs_from_stored_order_to_a_uniform_shuffle(samples, size):
    def score(order):
        return audit(
            [rank_of([epoch_of(np.array_split(order, samples // size))])], samples, own_data=False
        ).shuffle_score

    rng, stored = np.random.default_rng(0), np.arange(samples)
    quarters = np.concatenate([rng.permutation(part) for part in np.split(stored, 4)])
    assert score(stored) < 0.02 < score(quarters) < 0.85 < 0.93 < score(rng.permutation(samples))


def test_ids_that_say_nothing_of_the_stored_order_get_no_score():
    ids = LABELS["hashes"](np.arange(800)).reshape(-1, 8)
    assert audit([rank_of([epoch_of(ids)])], 800, own_data=True).shuffle_score is None
