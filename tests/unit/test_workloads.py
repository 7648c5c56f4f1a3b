"""The shared transforms and the built-in models."""

import io
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer, Tokenizer
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel
from torchvision.transforms import functional

from feedbench.actors.contracts.manifest import open_prepared
from feedbench.actors.modalities import image_text, images, models, text, tokens
from feedbench.actors.modalities.byte_pairs import BytePairs
from feedbench.actors.modalities.pipeline import rows_of
from feedbench.actors.prepare.sample import documents, picture

FRAGMENTS = [
    " ba",
    "ke",
    "do.",
    " ",
    "   ",
    "\n\n",
    "'ll",
    "'",
    "l",
    "<|endoftext|>",
    "<|",
    "漢字",
    "🙂",
    "123",
    "x" * 40,
    "[SEP]",
]


@pytest.fixture(scope="module", params=["byte-level", "word-piece"])
def tokenizer_file(request, tokenizer, tmp_path_factory):
    if request.param == "byte-level":
        return f"{tokenizer}/tokenizer.json"
    trained = BertWordPieceTokenizer()
    trained.train_from_iterator(documents(50), 300, show_progress=False)
    BertWordPieceTokenizer(trained.get_vocab()).save(file := str(tmp_path_factory.mktemp("bert") / "tokenizer.json"))
    return file


@given(
    st.lists(st.sampled_from(FRAGMENTS), min_size=20, max_size=200).map("".join), st.integers(3, 24), st.integers(1, 90)
)
def test_cutting_first_gives_the_tokens_of_the_whole_text(tokenizer_file, document, seq_len, first_guess):
    whole = Tokenizer.from_file(tokenizer_file)
    whole.enable_truncation(seq_len)
    pipeline = text.TextPipeline(tokenizer_file, 0, seq_len)
    pipeline._chars = first_guess
    assert pipeline.encode(document) == pipeline._encode_with_offsets(document) == whole.encode(document).ids


AWKWARD = "ab1!' \n\t\r\xa0\x1c\x85\u2003é漢"


@pytest.fixture(scope="module")
def merges_everything():
    """Unlike the sample's, its tokens join whitespace, digits and marks."""
    rng, trained = np.random.default_rng(0), ByteLevelBPETokenizer()
    texts = ["".join(rng.choice([*AWKWARD, *"   \n\n"], 300)) for _ in range(300)]
    trained.train_from_iterator(texts, 900, show_progress=False, special_tokens=["<|endoftext|>"])
    whole = Tokenizer.from_str(trained.to_str())
    return whole, BytePairs(whole)


@settings(max_examples=400)
@given(st.text(AWKWARD, max_size=120) | st.text(max_size=40), st.integers(1, 30))
def test_tiktoken_gives_the_tokenizers_own_tokens(merges_everything, document, wanted):
    whole, fast = merges_everything
    expected = whole.encode(document).ids
    assert (fast.whole(document).tolist(), fast.first(document, wanted)) == (expected, expected[:wanted])


@pytest.mark.parametrize(
    ("ids", "merges"),
    [(["bc", "ab", "abc"], [("b", "c"), ("a", "b"), ("ab", "c")]), (["ab", "bc"], [("b", "c"), ("a", "b")])],
    ids=["a token that its letters do not give", "ids out of order"],
)
def test_a_tokenizer_that_tiktoken_would_misread_is_left_to_itself(ids, merges):
    vocabulary = {token: number for number, token in enumerate([*sorted(ByteLevel.alphabet()), *ids])}
    whole = Tokenizer(BPE(vocabulary, merges))
    whole.pre_tokenizer = ByteLevel(add_prefix_space=False)
    assert BytePairs(whole).whole("abc") is None


def test_what_is_cut_off_is_not_tokenised(tokenizer_file):
    pipeline, lengths = text.TextPipeline(tokenizer_file, 0, 128), []
    real, pipeline._byte_pairs = pipeline._tokenizer, SimpleNamespace(first=lambda *_: None)
    encode = lambda part, **how: lengths.append(len(part)) or real.encode(part, **how)  # noqa: E731
    pipeline._tokenizer = SimpleNamespace(encode=encode, post_process=real.post_process)
    assert pipeline.transform({"id": 0, "text": " ".join(documents(500))})["attention_mask"].all()
    assert sum(lengths) < 4000


@given(st.integers(0, 50), st.integers(8, 700), st.integers(8, 700), st.randoms(use_true_random=False))
def test_the_crop_is_within_2_levels_of_pillows(seed, height, width, rng):
    data = picture(seed, height, width)
    box = images.random_box(height, width, rng)
    expected = functional.pil_to_tensor(functional.resized_crop(Image.open(io.BytesIO(data)), *box, [224, 224]))
    assert (images.resized_crop(data, box).int() - expected).abs().max() <= 2


@pytest.mark.parametrize(("modality", "module"), [("text", text), ("images", images), ("image+text", image_text)])
def test_whole_columns_give_the_batch_that_single_samples_do(data_dir, modality, module):
    pipeline = module.pipeline(open_prepared(f"{data_dir}/{modality}"), 16)
    columns = {"id": np.arange(5), "label": np.arange(5), "text": documents(5, 9)}
    columns["image"] = [picture(n, 50 + 100 * n, 300) for n in range(5)]
    random.seed(0)
    whole = pipeline.tensors(pipeline.arrays(columns))
    random.seed(0)
    torch.testing.assert_close(whole, pipeline.collate([pipeline.transform(row) for row in rows_of(columns)]))


@pytest.mark.parametrize(
    ("modality", "module", "model"),
    [
        ("text", text, models.Gpt2),
        ("tokens", tokens, models.Gpt2),
        ("images", images, models.Resnet18),
        ("image+text", image_text, models.Clip),
    ],
)
def test_each_model_trains_all_its_weights_on_its_batch(data_dir, modality, module, model):
    """DDP needs a gradient for every weight."""
    data = open_prepared(f"{data_dir}/{modality}")
    batch = pickle.loads(pickle.dumps(module.pipeline(data, 16))).example(2)
    for built in (model(SimpleNamespace(prepared=data)), models.Tiny(None)):
        loss = built(batch)
        loss.backward()
        assert loss.isfinite()
        assert all(weight.grad is not None for weight in built.parameters())


def test_gpt2_has_the_same_loss_in_chunks_and_ignores_padding(monkeypatch):
    model = models.Gpt2(SimpleNamespace(prepared=None)).eval()
    ids = torch.tensor(np.random.default_rng(0).integers(0, 1000, (4, 8)))
    batch = {"input_ids": ids, "attention_mask": torch.arange(8).expand(4, 8) < 6}
    expected = model({"input_ids": ids[:, :6]}).item()
    monkeypatch.setattr(models.Gpt2, "tokens_kept", lambda *_: 24)
    monkeypatch.setattr(models.Gpt2, "_LOGITS_AT_ONCE", 5)
    assert model(batch).item() == pytest.approx(expected, rel=1e-4)


def test_gpt2_attends_causally_with_no_mask_as_the_flash_kernel_needs(monkeypatch):
    calls, attend = [], torch.nn.functional.scaled_dot_product_attention

    def noting(*tensors, **settings):
        calls.append((settings["attn_mask"], settings["is_causal"]))
        return attend(*tensors, **settings)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    models.Gpt2(SimpleNamespace(prepared=None))({"input_ids": torch.ones(2, 8), "attention_mask": torch.ones(2, 8)})
    assert calls == [(None, True)] * 6


def test_gpt2_recomputes_only_what_the_device_cannot_hold(monkeypatch):
    model = models.Gpt2(SimpleNamespace(prepared=None))

    def saved_bytes(rows):
        saved = {}

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), torch.autocast("cpu"):
            loss = model({"input_ids": torch.ones(rows, 16)})
        assert loss.requires_grad
        return sum(saved.values())

    assert (saved_bytes(2) - saved_bytes(1)) / 16 < model._bytes_per_token
    for gibibytes, batch in ((14.5, 128 * 128), (79, 128 * 1024)):
        card = SimpleNamespace(total_memory=gibibytes * (1 << 30))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _, card=card: card)
        assert batch <= model.tokens_kept(torch.device("cuda")) < card.total_memory / model._bytes_per_token
