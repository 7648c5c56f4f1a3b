"""Real DataLoaders in this process: each fault gets its cause, and its mended twin is not blamed."""

import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

import feedbench
from benchmarks import planted
from feedbench.actors.measure.in_process import record_here
from feedbench.actors.probe import fingerprints
from feedbench.analysis.audit.audit import audit

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
N = 400


@pytest.mark.parametrize("has_ids", [True, False])
@pytest.mark.parametrize("fault", planted.FAULTS)
def test_a_planted_fault_and_its_twin(fault, has_ids):
    def result(mended):
        return planted.audited(fault, planted.shape_for(fault, 7 + has_ids, mended, has_ids, 2, 2), mended)

    assert planted.causes(result(mended=False)) == {planted.FAULTS[fault][0]}
    assert result(mended=True).verdict == "pass"


class Rows(Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return N

    def __getitem__(self, index):
        return self.make(index)


class Stream(IterableDataset):
    """`make(numbers)` gets the worker's numbers, in a new order for each epoch."""

    def __init__(self, make, is_split=True):
        self.make, self.is_split, self.number = make, is_split, 0

    def set_epoch(self, epoch):
        self.number = epoch

    def __iter__(self):
        info, order = get_worker_info(), random.Random(self.number).sample(range(N), N)
        return iter(self.make(order[info.id :: info.num_workers] if info and self.is_split else order))


def result_of(loader, samples=None, **facts):
    return audit([record_here(loader, samples)], samples, own_data=True, **facts)


def found(loader, samples=None, **facts):
    return {finding.cause for finding in result_of(loader, samples, **facts).findings}


def shuffled(make, **more):
    return DataLoader(Rows(make), 8, shuffle=True, **more)


def test_a_sample_that_is_changed_in_place_even_under_random_augmentation():
    for copies, noise in itertools.product((False, True), (0, 1)):
        stored = torch.arange(1.0, N + 1)[:, None]

        def make(index, stored=stored, copies=copies, noise=noise):
            row = stored[index].clone() if copies else stored[index]
            return row.mul_(0.5) + (torch.rand(1) if noise else 0)

        assert found(shuffled(make)) == (set() if copies else {"changed_in_place"})


def test_a_stream_that_changes_its_samples_in_place():
    stored = np.ones((N, 2)).cumsum(axis=0)
    for out, expected in ((lambda n: None, set()), (lambda n: stored[n], {"changed_in_place"})):
        stream = Stream(lambda order, out=out: ({"id": n, "x": np.add(stored[n], 0.1, out=out(n)) + 0} for n in order))
        assert found(DataLoader(stream, 8), N) == expected


def test_randomness_of_any_origin_is_not_wrong_content():
    class ByEpoch(Rows):
        def set_epoch(self, epoch):
            self.make = lambda index: np.random.default_rng([epoch, index]).random(2)

    assert found(DataLoader(ByEpoch(None), 8, shuffle=True)) == set()
    assert found(shuffled(lambda index: np.random.default_rng().random(2))) == set()
    assert found(shuffled(lambda index: np.array([index, random.random() < 0.02]))) == set()
    assert found(shuffled(lambda index: np.array([index, get_worker_info().seed]), num_workers=2)) == set()


def test_a_collate_function_that_parts_ids_from_contents():
    def loader(sorts_the_ids):
        def collate(rows):
            ordered = sorted(rows, key=lambda row: row[1])
            return {"id": [n for n, _ in (ordered if sorts_the_ids else rows)], "x": [x for _, x in ordered]}

        return shuffled(lambda index: (index, f"text {index}"), collate_fn=collate)

    assert (found(loader(False)), found(loader(True))) == ({"mixed_up"}, set())


def test_a_generator_from_before_the_fork_and_workers_that_are_seeded_alike():
    rng = np.random.default_rng(0)
    (finding,) = result_of(shuffled(lambda index: index + rng.random(2), num_workers=2)).findings
    assert (finding.cause, "workers and epochs" in finding.message) == ("generator_copied", True)
    assert found(shuffled(lambda index: rng.random(2))) == set()
    seeders = np.random.seed, lambda _: np.random.seed(get_worker_info().seed % 2**32)
    loaders = [
        shuffled(lambda index: index + np.random.rand(2), num_workers=2, worker_init_fn=seed) for seed in seeders
    ]
    assert list(map(found, loaders)) == [{"seeds_alike"}, set()]


def test_a_loop_that_tries_the_next_sample_is_seen_and_an_index_that_is_only_mapped_is_not():
    class Retrying(Rows):
        def __getitem__(self, index):
            while True:
                try:
                    return self.make(index) + torch.rand(1)
                except ZeroDivisionError:
                    index = random.randrange(N)

    class Mapped(Rows):
        def __getitem__(self, index):
            index = N - 1 - index
            return self.make(index)

    assert found(DataLoader(Retrying(lambda n: 1 / (n % 20)), 8, shuffle=True)) == {"same_ids_lost"}
    assert found(DataLoader(Mapped(float), 8, shuffle=True)) == set()


def test_augmentation_hides_identity_but_not_workers_in_step_or_a_wrong_total():
    def loader(is_split=True, caption=False, steps=None):
        def make(order):
            rows = ((torch.rand(4), n * 7919 % 11, f"photo {n}" * caption) for n in order)
            return itertools.islice(rows, steps)

        return DataLoader(Stream(make, is_split), 8, num_workers=2)

    hidden = result_of(loader(), N)
    assert (hidden.verdict, "random augmentation" in hidden.unmade["duplicates"]) == ("unchecked", True)
    assert result_of(loader(caption=True), N).verdict == "pass"
    assert found(loader(is_split=False, steps=N // 2), N) == {"workers_alike"}
    assert [finding.kind for finding in result_of(loader(steps=40), N).findings] == ["missing"]


def test_workers_that_pack_the_same_documents_each_in_its_own_order():
    def packed(order):
        documents = (
            np.random.default_rng(n).integers(50_000, size=30 + n % 40) for n in random.sample(order, len(order))
        )
        tokens = np.concatenate(list(documents))
        return tokens[: len(tokens) // 512 * 512].reshape(-1, 64)

    results = [result_of(DataLoader(Stream(packed, is_split), 8, num_workers=2)) for is_split in (False, True)]
    assert [[finding.cause for finding in result.findings] for result in results] == [["workers_alike"], []]


def test_padding_to_the_longest_in_a_batch_does_not_hide_identity():
    stream = Stream(lambda order: (torch.arange(n, n + 3 + n % 9) for n in order))
    loader = DataLoader(stream, 8, collate_fn=lambda rows: pad_sequence(rows, batch_first=True))
    assert result_of(loader, N).verdict == "pass"


def test_batches_whose_first_axis_is_not_their_samples():
    loader = shuffled(lambda index: torch.full([300], index), collate_fn=lambda rows: torch.stack(rows, dim=1))
    result = result_of(loader)
    assert (result.verdict, result.epochs[0].delivered) == ("pass", N)
    stream = DataLoader(Stream(lambda order: (torch.full([300], n) for n in order)), 8, collate_fn=loader.collate_fn)
    assert result_of(stream, N).verdict == "pass"


def test_a_loop_that_replays_its_first_epoch_for_ever_is_stopped():
    with pytest.raises(feedbench.DeliveryError, match="does not seem to end"):
        feedbench.assert_delivery(itertools.cycle(shuffled(float)))


def test_what_goes_wrong_after_the_samples_were_read():
    class Prefetcher:
        def __init__(self, arrange):
            self.inner, self.arrange = shuffled(lambda index: index + torch.rand(2), num_workers=2), arrange

        def __iter__(self):
            return iter(self.arrange(list(self.inner)))

    assert found(Prefetcher(lambda batches: batches)) == set()
    assert found(Prefetcher(lambda batches: batches[1:] + batches[-1:])) == {"batch_repeated"}
    assert result_of(Prefetcher(lambda batches: batches[:-1])).verdict == "fail"
    copying = shuffled(lambda index: torch.full([2], index), collate_fn=lambda rows: torch.stack([rows[0]] * len(rows)))
    assert found(copying) == {"rows_alike"}


def test_an_error_that_becomes_a_placeholder_and_one_that_is_only_a_cache_miss():
    class Forgiving(Rows):
        def __getitem__(self, index):
            try:
                return torch.full([2], index + 1 / (index % 10)), index % 3
            except ZeroDivisionError:
                return self.make(index), index % 3

    loaders = (
        DataLoader(Forgiving(make), 8, shuffle=True)
        for make in (lambda n: torch.zeros(2), lambda n: torch.full([2], -1.0 * n))
    )
    assert list(map(found, loaders)) == [{"placeholder"}, set()]


def test_a_weight_for_each_class_where_each_sample_needs_one():
    loaders = (DataLoader(Rows(float), 8, sampler=WeightedRandomSampler([1.0] * weights, N)) for weights in (6, N))
    assert [found(feedbench.declare(loader, replacement=True)) for loader in loaders] == [{"too_few_weights"}, set()]


def test_a_sampler_that_draws_twice_the_length_is_not_taken_for_one_draw_in_each_worker():
    loader = DataLoader(Rows(float), 8, sampler=WeightedRandomSampler([1.0] * N, 2 * N), num_workers=2)
    assert found(feedbench.declare(loader, replacement=True)) == set()


def test_data_that_holds_every_text_twice_is_not_blamed():
    result = result_of(DataLoader(Stream(lambda order: (f"text {n // 2}" for n in order)), 8, num_workers=2), N)
    assert (result.verdict, "data's own" in result.notes[0]) == ("pass", True)
    assert result_of(DataLoader(Stream(lambda order: (torch.ones(2) for _ in order)), 8), N).verdict == "unchecked"


def test_a_sampler_over_a_part_of_the_data_set_is_held_to_that_part():
    result = result_of(DataLoader(Rows(float), 8, sampler=SubsetRandomSampler(range(0, N, 2))))
    assert (result.verdict, result.samples) == ("pass", N // 2)


def test_batches_that_are_sized_by_tokens_are_not_short():
    def by_tokens(order):
        order = sorted(order, key=lambda n: n % 4)
        for length, group in itertools.groupby(order, lambda n: n % 4):
            rows = [np.full(8 << length, n) for n in group]
            yield from np.array_split(rows, 1 << length)

    assert "short_batches" not in {f.kind for f in result_of(DataLoader(Stream(by_tokens), None), N).findings}
    by_shard = Stream(
        lambda order: (np.array(order[a:][:20][b : b + 8])[:, None] for a in range(0, N, 20) for b in (0, 8, 16))
    )
    assert [finding.kind for finding in result_of(DataLoader(by_shard, None), N).findings] == ["short_batches"]


@pytest.mark.parametrize("has_labels", [True, False])
def test_a_small_buffer_over_sorted_data(has_labels):
    def loader(buffer):
        def make(order):
            place = {n: at for at, n in enumerate(order)}
            mixed = sorted(order, key=lambda n: (n // buffer, place[n]))
            return ({"id": n} | ({"label": n // 40} if has_labels else {}) for n in mixed)

        return DataLoader(Stream(make), 8)

    assert (found(loader(8), N), found(loader(N), N)) == ({"few_classes" if has_labels else "neighbours"}, set())
    assert found(loader(8), N, stored_shuffled=True) == ({"few_classes"} if has_labels else set())


def test_a_mixture_is_shown_and_held_to_its_shares():
    def loader(weights, **declared):
        rows = [{"x": float(n), "from": "web" if n < 900 else "code"} for n in range(1000)]
        sampler = WeightedRandomSampler([weights[0]] * 900 + [weights[1]] * 100, 1000, generator=torch.Generator())
        batches = DataLoader(ConcatDataset([rows[:900], rows[900:]]), 10, sampler=sampler)
        return feedbench.declare(batches, mixture={"web": 1, "code": 1}, **declared)

    for sources in (None, "from", {"web": range(900), "code": range(900, 1000)}):
        result = result_of(loader([1 / 900, 1 / 100], sources=sources))
        web, code = result.sources
        assert (result.verdict, code.share) == ("pass", pytest.approx(0.5, abs=0.05))
        assert web.times_each < 1.5 < 4 < code.times_each
        assert [f.kind for f in result_of(loader([0.5, 0.5], sources=sources)).findings] == ["mixture_mismatch"]
    assert list(result_of(loader([1, 1], sources="origin")).unmade) == ["mixture_mismatch"]
    with pytest.raises(ValueError, match="range"):
        loader([1, 1], sources={"web": range(900)})


def test_persistent_workers_serve_plain_batches_after_the_audit():
    loader = shuffled(float, num_workers=2, persistent_workers=True)
    assert feedbench.assert_delivery(loader, strict=True) == []
    assert sorted(torch.cat(list(loader)).tolist()) == list(range(N))


@dataclasses.dataclass
class Fields:
    a: object
    b: object


@settings(max_examples=50)
@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=9), st.sampled_from([torch.float32, torch.bfloat16, torch.int16])
)
def test_fingerprints_are_equal_just_where_the_rows_are(numbers, dtype):
    rows = torch.tensor(numbers)[:, None, None].expand(-1, 3, 2).to(dtype)
    texts = [f"text {number}" for number in numbers]
    for batch in (rows, (rows, texts), {"inputs": {"x": rows}}, Fields(rows.transpose(1, 2), texts), texts):
        columns = fingerprints.of_batch(batch, len(numbers))
        assert columns
        for column in columns.values():
            assert np.array_equal(np.equal.outer(column, column), np.equal.outer(numbers, numbers))


def test_a_loader_that_starts_only_under_fork_is_told_so(capsys):
    def notes(**settings):
        feedbench.assert_delivery(DataLoader(range(64), 8, True, num_workers=1, **settings))
        return capsys.readouterr().err

    assert "only because feedbench forks" in notes(collate_fn=lambda batch: batch)
    assert "forks" not in notes(collate_fn=lambda batch: batch, multiprocessing_context="fork") + notes()
