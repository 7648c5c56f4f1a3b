"""What only a GPU can show. It needs one, and no Ray: python -m benchmarks.gpu [models] [memory]"""

import statistics
import threading
import time
from contextlib import contextmanager

import torch

from benchmarks.common import main, row
from feedbench.actors import modalities
from feedbench.actors.contracts.job import Step
from feedbench.actors.contracts.reference import Reference
from feedbench.actors.metrics.nvml import Gpus
from feedbench.analysis.health.trials import pace_and_stall
from feedbench.orchestrator.doctor.trials import known_spec
from feedbench.orchestrator.sweep.local_ranks import local_ranks

SECONDS = 2.5


def paced(ctx):
    """A batch that suits each built-in model, ready once in each period."""
    size, options = ctx.batch_size, ctx.options
    batch = {"input_ids": torch.randint(1000, (size, options["seq_len"]))}
    if options["images"]:
        batch["image"] = torch.randint(255, (size, 224, 224, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
        batch["label"] = torch.randint(1000, (size,))
    batch = {name: values.pin_memory() for name, values in batch.items()}

    def batches():
        began = time.perf_counter()
        for number in range(1, options["batches"] + 1):
            time.sleep(max(began + number * options["period"] - time.perf_counter(), 0))
            yield batch

    return batches()


@contextmanager
def nvml_readings():
    gpus, readings, done = Gpus(), [], threading.Event()

    def read():
        while not done.wait(0.1):
            readings.append((time.time(), gpus.read()[0]))

    threading.Thread(target=read, daemon=True).start()
    yield readings
    done.set()


def trial(ranks, model, size, seq_len, step, period, batches):
    """The record, NVML's utilisation late in the epoch, and the most memory in use."""
    options = {"seq_len": seq_len, "images": model != "gpt2", "period": period, "batches": batches}
    spec = known_spec("gpu", "paced", 1, options, step=step, use_gpu=True)
    changed = {"loader": Reference(label="paced", source=__file__, name="paced"), "samples": size * batches}
    changed["cell"] = spec.cell.model_copy(update={"batch_size": size})
    if step.has_model:
        changed |= {"model": modalities.model_reference(model), "needs_real_batch": True}
    with nvml_readings() as readings:
        record = ranks.run(spec.model_copy(update=changed))
    if record.error:
        raise RuntimeError(f"{record.error}\n{record.log}")
    epoch = record.ranks[0].epochs[0]
    late = [each.util_pct for at, each in readings if 0.4 < (at - epoch.started) / epoch.finished[-1] < 1]
    return record, statistics.mean(late), max(each.memory_bytes for _, each in readings)


def with_models():
    imports = [name for model in ("gpt2", "resnet18", "clip") for name in modalities.model_preload(model, True)]
    return local_ranks(imports, {})


def models():
    """Each model fed and starved, under its real step and under sleep:MS. Times are ms a batch."""
    row("model", "batch", "step alone", "loader", "real", "stall %", "expected %", "NVML %", "sleep", "its stall %")
    with with_models() as ranks:
        for model, size, seq_len in ("gpt2", 64, 1024), ("resnet18", 256, 1), ("resnet18", 32, 1), ("clip", 256, 77):
            fed = trial(ranks, model, size, seq_len, Step(kind="train"), 0, 40)
            alone = fed[0].ranks[0].step_alone_seconds
            batches = max(int(SECONDS / alone / 2), 15)
            starved = trial(ranks, model, size, seq_len, Step(kind="train"), 2 * alone, batches)
            sleep = Step(kind="sleep", sleep_ms=round(1000 * alone, 1))
            for period, (record, busy, _) in (0, fed), (2 * alone, starved):
                pace, stall = pace_and_stall(record)
                imitated = pace_and_stall(trial(ranks, model, size, seq_len, sleep, period, batches)[0])
                expected = 100 * max(1 - record.ranks[0].step_alone_seconds / period, 0) if period else 0
                figures = 1e3 * alone, 1e3 * period, 1e3 * pace, stall, expected, busy, 1e3 * imitated[0], imitated[1]
                row(model, size, *(f"{each:.1f}" for each in figures))


def memory():
    """GPT-2 keeps within the GPU's memory at any batch size."""
    row("batch of 1,024 tokens", "step, ms", "most GiB in use")
    with with_models() as ranks:
        for size in 128, 512:
            record, _, most = trial(ranks, "gpt2", size, 1024, Step(kind="train"), 0, 4)
            row(size, f"{1000 * record.ranks[0].step_alone_seconds:.0f}", f"{most / 2**30:.1f}")


if __name__ == "__main__":
    main([models, memory])
