"""The built-in sample: generated text and pictures, the same everywhere, that need no network."""

import json
from pathlib import Path

import numpy as np

from feedbench.actors.contracts.modality import MODALITIES, ModalityName

SAMPLE_VERSION = "1"
_DOCUMENTS, _PICTURES, _CLASSES = 8192, 2048, 8
END_OF_TEXT = "<|endoftext|>"


def documents(count: int, mean_words: int = 250, seed: int = 0) -> list[str]:
    """Made-up words at the frequencies of a natural language, in documents of uneven length."""
    rng = np.random.default_rng(seed)
    syllables = [consonant + vowel for consonant in "bdfghklmnprstvz" for vowel in "aeiou"]
    drawn_syllables = (rng.integers(len(syllables), size=1 + rank.bit_length() // 4) for rank in range(4000))
    words = np.array(["".join(syllables[at] for at in each) for each in drawn_syllables], object)
    words[10::17] += "."
    weights = 1 / np.arange(1, len(words) + 1)
    lengths = 1 + rng.gamma(2, mean_words / 2, count).astype(int)
    drawn = rng.choice(words, lengths.sum(), p=weights / weights.sum())
    return [" ".join(document.tolist()) for document in np.split(drawn, lengths.cumsum()[:-1])]


def picture(seed: int, height: int = 192, width: int = 256) -> bytes:
    """A JPEG with broad shapes and fine grain, so that it compresses about as a photograph does."""
    import simplejpeg
    from PIL import Image

    rng = np.random.default_rng(seed)
    shapes = Image.fromarray(rng.integers(16, 224, (6, 8, 3), np.uint8)).resize(
        (width, height), Image.Resampling.BILINEAR
    )
    grain = np.frombuffer(rng.bytes(height * width), np.uint8).reshape(height, width, 1) >> 3
    return simplejpeg.encode_jpeg(np.asarray(shapes) + grain, quality=85, colorsubsampling="420")


def write_sample(modality: ModalityName, folder: Path) -> None:
    """Write the sample as a user's files would lie, so that it takes the same way through prepare."""
    fields = MODALITIES[modality].fields
    if "image" not in fields:
        (folder / "sample.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in documents(_DOCUMENTS)))
        return
    for index, caption in enumerate(documents(_PICTURES, mean_words=12)):
        path = folder / f"class-{index % _CLASSES}" / f"{index:05d}.jpg"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(picture(index))
        if "text" in fields:
            path.with_suffix(".txt").write_text(caption)


def write_tokenizer(folder: Path) -> None:
    """A small byte-level BPE, built as GPT-2's is, trained on the sample."""
    from tokenizers import ByteLevelBPETokenizer

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(documents(300), 2048, show_progress=False, special_tokens=[END_OF_TEXT])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
