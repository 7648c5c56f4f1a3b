"""Each library's own loader over the prepared text, in the order of the arguments."""

import sys
from pathlib import Path

import litdata
import streaming
import webdataset
from torchdata.stateful_dataloader import StatefulDataLoader

folder = Path(sys.argv[1])


def by_torchdata():
    return StatefulDataLoader(range(211), 8, shuffle=True, num_workers=2)


def by_webdataset():
    shards = webdataset.WebDataset(sorted(map(str, folder.glob("webdataset/*.tar"))), shardshuffle=12)
    return webdataset.WebLoader(shards.shuffle(100).to_tuple("txt"), batch_size=8, num_workers=2)


def by_streaming():
    samples = streaming.StreamingDataset(local=str(folder / "mds"), shuffle=True, batch_size=8)
    return streaming.StreamingDataLoader(samples, batch_size=8, num_workers=2)


def by_litdata():
    samples = litdata.StreamingDataset(str(folder / "litdata"), shuffle=True)
    return litdata.StreamingDataLoader(samples, batch_size=8, num_workers=2)


if __name__ == "__main__":
    for loader in [globals()[f"by_{name}"]() for name in sys.argv[2:]]:
        for _ in range(2):
            print(sum(1 for _ in loader))
