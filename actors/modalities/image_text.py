"""Images with captions. A batch is `id`, `image`, and `input_ids` and `attention_mask` of at most 77 tokens."""

from typing import Any

from feedbench.actors.contracts.manifest import Prepared
from feedbench.actors.modalities import text
from feedbench.actors.modalities.images import ImagePipeline
from feedbench.actors.modalities.pipeline import Sample

CAPTION_TOKENS = 77  # as many as CLIP reads


class ImageTextPipeline(ImagePipeline):
    def __init__(self, captions: text.TextPipeline) -> None:
        self._captions = captions

    def others(self, sample: Sample) -> dict[str, Any]:
        return self._captions.transform(sample)


def pipeline(data: Prepared, seq_len: int) -> ImageTextPipeline:
    return ImageTextPipeline(text.pipeline(data, min(seq_len, CAPTION_TOKENS)))
