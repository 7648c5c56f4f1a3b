"""feedbench.transforms.Recipe against the Compose that it stands in for."""

import io
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from feedbench.actors.prepare import sample
from feedbench.transforms import Recipe

SPREAD = (0.229, 0.224, 0.225)
NORMAL = (0.485, 0.456, 0.406), SPREAD
COMPOSES = [
    v1.Compose([v1.RandomResizedCrop(64), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(*NORMAL)]),
    v1.Compose([v1.RandomHorizontalFlip(), v1.RandomResizedCrop((48, 64)), v1.ToTensor(), v1.Normalize(*NORMAL)]),
    v1.Compose([v1.Resize(72), v1.CenterCrop(64), v1.ToTensor(), v1.Normalize(*NORMAL)]),
    v1.Compose([v1.RandomCrop(40, padding=4), v1.RandomVerticalFlip(), v1.ToTensor(), v1.Normalize(*NORMAL)]),
    v2.Compose(
        [
            v2.ToImage(),
            v2.RandomResizedCrop(64, interpolation=InterpolationMode.BICUBIC),
            v2.RandomHorizontalFlip(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(*NORMAL),
        ]
    ),
]


@settings(max_examples=60)
@given(st.sampled_from(COMPOSES), st.integers(0, 999), st.integers(50, 300), st.integers(50, 300), st.booleans())
def test_the_same_seed_gives_the_same_pixels_and_leaves_the_generator_the_same(compose, seed, high, wide, as_bytes):
    data, recipe = sample.picture(seed, high, wide), pickle.loads(pickle.dumps(Recipe(compose)))
    image = Image.open(io.BytesIO(data)).convert("RGB")
    torch.manual_seed(seed)
    theirs, next_draw = compose(image), torch.rand(1)
    torch.manual_seed(seed)
    ours = recipe(data if as_bytes else image)
    assert (ours.dtype, torch.rand(1)) == (torch.uint8, next_draw)
    levels = (recipe.finish(ours[None])[0] - theirs) * 255 * torch.tensor(SPREAD)[:, None, None]
    assert levels.abs().max() <= 2.01


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        ([v1.ColorJitter(0.4), v1.ToTensor()], "ColorJitter"),
        ([v1.Resize(8, InterpolationMode.NEAREST), v1.ToTensor()], "bilinear or bicubic"),
        ([v1.ToTensor(), v1.Normalize(*NORMAL), v1.RandomCrop(8, padding=2)], "pads only before"),
        ([v1.Resize(8)], "ends in a tensor"),
    ],
)
def test_what_it_cannot_do_is_refused(steps, said):
    with pytest.raises(ValueError, match=said):
        Recipe(v1.Compose(steps))
