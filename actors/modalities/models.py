"""The built-in models, made from configs with no download. Each maps a batch on the device to its loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from feedbench.actors.contracts.context import LoaderContext

Batch = Mapping[str, Any]
_GPT2_VOCABULARY = 50257
_IGNORED = -100


def _field(batch: Batch, name: str) -> torch.Tensor:
    if not isinstance(batch, Mapping) or name not in batch:
        has = ", ".join(map(repr, batch)) if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
        raise TypeError(
            f"the built-in model needs {name!r} in each batch, and the loader gave {has}. "
            "Use ctx.transform and ctx.collate, or your own --model, or --step none or sleep:MS"
        )
    return batch[name]


def _pixels(batch: Batch) -> torch.Tensor:
    image = _field(batch, "image")
    return image if image.is_floating_point() else image.float().div_(127.5).sub_(1)


def _vocabulary(ctx: LoaderContext) -> int:
    tokenizer = ctx.prepared and ctx.prepared.manifest.tokenizer
    return max(tokenizer.vocab_size if tokenizer else 0, _GPT2_VOCABULARY)


class Gpt2(nn.Module):
    """6 layers, 8 heads, 512 wide."""

    _LOGITS_AT_ONCE = 2048  # tokens. The loss's float32 copies of all the logits would take 10 GB at batch 128
    _BODY_BYTES_PER_TOKEN = 180_000  # of activations. The loss keeps a float32 for each word of the vocabulary too
    _FIXED_BYTES = 4 << 30  # weights, the optimiser, CUDA's and NCCL's own, and the logits in flight
    _POSITIONS = 8192

    def __init__(self, ctx: LoaderContext) -> None:
        from transformers import AttentionInterface, GPT2Config, GPT2Model
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        super().__init__()
        # Under its own name this attention is given a dense mask, which rules out the flash kernel. Under another
        # it gets none, and is causal. Padding comes last and attention looks back, so that is enough.
        AttentionInterface.register("unmasked", sdpa_attention_forward)
        vocabulary = _vocabulary(ctx)
        shape = {"vocab_size": vocabulary, "n_positions": self._POSITIONS, "n_embd": 512, "n_layer": 6, "n_head": 8}
        fused = {"activation_function": "gelu_pytorch_tanh", "attn_implementation": "unmasked"}
        self.body = GPT2Model(GPT2Config(**shape, **fused, use_cache=False))
        self._bytes_per_token = self._BODY_BYTES_PER_TOKEN + 4 * vocabulary

    def tokens_kept(self, device: torch.device) -> int:
        """How many tokens' activations the device holds. Those of a batch's other tokens are computed twice."""
        memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 16 << 30
        return max(int(0.9 * memory) - self._FIXED_BYTES, 1 << 30) // self._bytes_per_token

    def forward(self, batch: Batch) -> torch.Tensor:
        tokens = _field(batch, "input_ids").long() % self.body.config.vocab_size  # of shards whose tokenizer is unknown
        targets = tokens.masked_fill(~batch["attention_mask"].bool(), _IGNORED) if "attention_mask" in batch else tokens
        rows = max(1, self.tokens_kept(tokens.device) // tokens.shape[1])
        # The backward pass begins with the part that came last, so that one is kept, and is a whole part.
        kept, *others = zip(tokens.split(rows), targets.split(rows), strict=True)
        losses = [checkpoint(self._summed_loss, *part, use_reentrant=False) for part in others]
        total = torch.stack([*losses, self._summed_loss(*kept)]).sum()
        return total / (targets[:, 1:] != _IGNORED).sum().clamp(min=1)

    def _summed_loss(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None] % self._POSITIONS
        hidden = self.body(inputs_embeds=self.body.wte(tokens), position_ids=positions).last_hidden_state
        chunks = (x.flatten(0, 1).split(self._LOGITS_AT_ONCE) for x in (hidden[:, :-1], targets[:, 1:]))
        head = self.body.wte.weight
        losses = [
            cross_entropy(nn.functional.linear(x, head), y, reduction="sum") for x, y in zip(*chunks, strict=True)
        ]
        return torch.stack(losses).sum()


class Resnet18(nn.Module):
    _CLASSES = 1000

    def __init__(self, ctx: LoaderContext) -> None:
        from torchvision.models import resnet18

        super().__init__()
        self.body = resnet18(num_classes=self._CLASSES).to(memory_format=torch.channels_last)

    def forward(self, batch: Batch) -> torch.Tensor:
        return cross_entropy(self.body(_pixels(batch)), _field(batch, "label").long() % self._CLASSES)


class Clip(nn.Module):
    """ViT-B/32, which is what CLIPConfig describes by default."""

    def __init__(self, ctx: LoaderContext) -> None:
        from transformers import CLIPConfig, CLIPModel

        super().__init__()
        # With an eos_token_id of 2, the caption is pooled at its highest token, which is GPT-2's end of text.
        self.body = CLIPModel(CLIPConfig(text_config={"vocab_size": _vocabulary(ctx), "eos_token_id": 2}))

    def forward(self, batch: Batch) -> torch.Tensor:
        return self.body(
            input_ids=_field(batch, "input_ids").long(), pixel_values=_pixels(batch), return_loss=True
        ).loss


class Tiny(nn.Module):
    """Takes a glance at any built-in batch, so that on a CPU the loader is still what gets measured."""

    _WIDTH = 16

    def __init__(self, ctx: LoaderContext) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(self._WIDTH, 32), nn.ReLU(), nn.Linear(32, self._WIDTH))

    def forward(self, batch: Batch) -> torch.Tensor:
        is_image = isinstance(batch, Mapping) and "image" in batch
        values = batch["image"][:, 0, 0] if is_image else _field(batch, "input_ids")
        glance = values[:, : self._WIDTH].long().remainder(256) / 256
        glance = nn.functional.pad(glance, (0, self._WIDTH - glance.shape[1]))
        return nn.functional.mse_loss(self.body(glance), glance)
