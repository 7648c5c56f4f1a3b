"""Each library as its quick-start sets it up, given the shared transform."""

import io

import datasets
import litdata
import ray.data
import streaming
import webdataset as wds
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms import v2

RECIPE = v2.Compose(
    [v2.RandomResizedCrop(224), v2.ToTensor(), v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
)


def _torch(ctx, dataset, **more):
    return DataLoader(dataset, ctx.batch_size, num_workers=ctx.num_workers, **more)


def _tars(ctx, transform):
    def fields(sample):
        return {
            "id": int(sample["__key__"]),
            "text": sample.get("txt"),
            "image": sample.get("jpg"),
            "label": sample.get("cls"),
        }

    return (
        wds.WebDataset(ctx.shards("webdataset"), shardshuffle=100)
        .shuffle(1000)
        .decode()
        .map(lambda s: transform(fields(s)))
    )


def webdataset(ctx):
    return _torch(ctx, _tars(ctx, ctx.transform), collate_fn=ctx.collate)


def mosaic(ctx):
    dataset = streaming.StreamingDataset(local=ctx.path("mds"), shuffle=True, batch_size=ctx.batch_size)
    return _torch(ctx, dataset, collate_fn=ctx.pipeline.transform_and_collate)


def ray_data(ctx):
    transform = ctx.transform
    rows = ray.data.read_parquet(ctx.path("parquet"), shuffle="files")
    rows = rows.map(lambda row: {k: v.numpy() if hasattr(v, "numpy") else v for k, v in transform(row).items()})
    return rows.iter_torch_batches(batch_size=ctx.batch_size, local_shuffle_buffer_size=1000)


def hf(ctx):
    dataset = datasets.Dataset.from_parquet(ctx.shards("parquet"), streaming=True, cache_dir=ctx.scratch)
    return _torch(ctx, dataset.shuffle(seed=0, buffer_size=1000), collate_fn=ctx.pipeline.transform_and_collate)


def hf_map(ctx):
    dataset = datasets.Dataset.from_parquet(ctx.shards("parquet"), cache_dir=ctx.scratch)
    return _torch(ctx, dataset, shuffle=True, collate_fn=ctx.pipeline.transform_and_collate)


def lit(ctx):
    dataset = litdata.StreamingDataset(ctx.path("litdata"), shuffle=True)
    settings = {"batch_size": ctx.batch_size, "num_workers": ctx.num_workers}
    return litdata.StreamingDataLoader(dataset, collate_fn=ctx.pipeline.transform_and_collate, **settings)


def recipe(sample):
    """torchvision's documented way, for --transform."""
    return {"image": RECIPE(Image.open(io.BytesIO(sample["image"])).convert("RGB")), "label": sample["label"]}
