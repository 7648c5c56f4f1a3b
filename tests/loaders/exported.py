"""A user's program: it takes `make_loader` from each script that it is given, and notes what each delivers."""

import pickle
import runpy
import sys
from pathlib import Path

from feedbench import helpers
from feedbench.actors.contracts.declaration import declaration_of
from feedbench.actors.contracts.record import RankRecord
from feedbench.actors.measure.loop import Loop
from feedbench.actors.probe.probe import Probe


def train(config):
    import torch.distributed as dist

    for script in map(Path, config["scripts"]):
        # Run as __main__ would be, so that Ray must send its functions by value.
        loader = runpy.run_path(str(script), run_name="exported")["make_loader"]()
        rank, loop = dist.get_rank() if dist.is_initialized() else 0, Loop(Probe("id"), 211)
        epochs = [loop.epoch(loader, number) for number in range(2)]
        record = RankRecord(rank=rank, node=0, declaration=declaration_of(loader), epochs=epochs)
        helpers.set_epoch(loader, 2)
        batches = [{name: values.numpy().copy() for name, values in batch.items()} for batch in loader]
        Path(config["folder"], f"{script.stem}.{rank}").write_bytes(pickle.dumps((record, batches)))
        helpers.wait_for_ranks()


if __name__ == "__main__":
    config = {"scripts": sys.argv[2:], "folder": Path.cwd()}
    if sys.argv[1] == "train":
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        ranks = ScalingConfig(num_workers=3, resources_per_worker={"CPU": 0, "memory": 1 << 20})
        where = RunConfig(storage_path=str(Path.cwd()))
        TorchTrainer(train, train_loop_config=config, scaling_config=ranks, run_config=where).fit()
    else:
        train(config)
