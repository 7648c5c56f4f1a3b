"""A training script of known pace, with a slow function planted in its transform. It knows nothing of feedbench.

It writes truth.json: its own count of the time that it waited, and of the planted function's share.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import time

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

MATRIX = np.ones((160, 160))


def sleeps():
    time.sleep(0.001)


def loops():
    total = 0
    for number in range(20_000):
        total += number * number
    return total


def multiplies():
    return MATRIX @ MATRIX @ MATRIX @ MATRIX @ MATRIX @ MATRIX


def sorts(numbers=tuple(range(100_000, 0, -1))):
    return sorted(numbers)[0]


def others(kind):
    """The rest of a sample's work: a little of each other kind."""
    if kind is not loops:
        sum([number * number for number in range(1500)])
    if kind is not multiplies:
        np.dot(MATRIX[:100], MATRIX)
    if kind is not sleeps:
        time.sleep(0.00005)


class Samples(Dataset):
    def __init__(self, args):
        self.args, self.rank = args, int(os.environ.get("RANK", 0))
        self.seconds = multiprocessing.get_context(args.start).Array("d", 2)

    def __len__(self):
        return self.args.samples

    def __getitem__(self, index):
        args = self.args
        if args.sample_ms and args.slow_rank in (None, self.rank):
            time.sleep(args.sample_ms / 1000)
        if args.burst_ms and index % (8 * args.batch_size) == 0:
            time.sleep(args.burst_ms / 1000)
        if planted := globals().get(args.planted):
            began = time.perf_counter()
            planted()
            between = time.perf_counter()
            others(planted)
            seconds = self.seconds.get_obj()
            seconds[0] += between - began
            seconds[1] += time.perf_counter() - began
        return index % 10, index


def gpu_step(milliseconds):
    """Queues about so much work, and does not wait for it."""
    matrix = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)

    def work(times):
        for _ in range(times):
            matrix @ matrix

    def timed(times):
        torch.cuda.synchronize()
        began = time.perf_counter()
        work(times)
        torch.cuda.synchronize()
        return time.perf_counter() - began

    timed(1000)
    times = round(milliseconds / timed(1000))
    return lambda: work(times), timed(20 * times) / 20


def seconds_of(action, after):
    after()
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def parse():
    parser = argparse.ArgumentParser()
    for name, default in {"samples": 640, "batch-size": 16, "workers": 1, "epochs": 1, "prefetch": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in "step-ms", "sample-ms", "burst-ms", "start-ms":
        parser.add_argument(f"--{name}", type=float, default=0)
    for name in "gpu", "sync", "persistent":
        parser.add_argument(f"--{name}", action="store_true")
    parser.add_argument("--slow-rank", type=int)
    parser.add_argument("--planted", default="")
    parser.add_argument("--start", default="fork")
    return parser.parse_args()


class Starts:
    def __init__(self, milliseconds):
        self.seconds = milliseconds / 1000

    def __call__(self, worker):
        time.sleep(self.seconds)


def main():
    args, sampler, meeting = parse(), None, 0
    samples = Samples(args)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        sampler = DistributedSampler(samples)
    with_workers = {"multiprocessing_context": args.start, "prefetch_factor": args.prefetch}
    with_workers |= {"persistent_workers": args.persistent, "worker_init_fn": Starts(args.start_ms)}
    shuffle = not sampler and not args.burst_ms
    loader = DataLoader(
        samples, args.batch_size, shuffle, sampler, num_workers=args.workers, **with_workers if args.workers else {}
    )
    step, step_seconds = gpu_step(args.step_ms) if args.gpu else (lambda: time.sleep(args.step_ms / 1000), 0)
    if args.sync and not args.gpu:  # what meeting takes when no rank is late is a part of the step
        dist.barrier()
        meeting = statistics.mean(seconds_of(dist.barrier, after=step) for _ in range(20))
    stepped, began = 0.0, time.perf_counter()
    for epoch in range(args.epochs):
        if sampler:
            sampler.set_epoch(epoch)
        for _ in loader:
            before = time.perf_counter()
            step()
            stepped += step_seconds or time.perf_counter() - before + meeting
            if args.sync:
                torch.cuda.synchronize() if args.gpu else dist.barrier()
    if args.gpu:
        torch.cuda.synchronize()
    seconds, (planted, all_work) = time.perf_counter() - began, samples.seconds
    if not samples.rank:
        with open("truth.json", "w") as file:
            json.dump({"stall": 100 * (1 - stepped / seconds), "share": all_work and 100 * planted / all_work}, file)


if __name__ == "__main__":
    main()
