"""What the records of the doctor's trials show."""

import numpy as np

from feedbench.actors.contracts.record import TrialRecord
from feedbench.analysis.health.check import Check
from feedbench.analysis.stats.timing import timing
from feedbench.analysis.text import count

_PACE_TOLERANCE = 0.05
_STALL_TOLERANCE_PCT = 10  # a GPU that idles lowers its clocks, and so lengthens the step that it was timed with
_IDLE = "Stop whatever else uses the machine, and run this again. If it still fails, do not trust figures from here."


def ranks_check(record: TrialRecord, on_gpu: bool, nodes: int, nvml_uuids: set[str]) -> list[Check]:
    """Each rank has a GPU of its own, and the ranks can reach each other."""
    name, ranks = "all_reduce" if nodes == 1 else "network", record.cell.ranks
    what = f"{'An NCCL' if on_gpu else 'A gloo'} all-reduce among {count(ranks, 'rank')}"
    what += f" on {nodes} nodes" if nodes > 1 else ""
    if record.error:
        return [Check(name, "fail", f"{what} failed: {record.error}.", _remedy(record, on_gpu, nodes))]
    checks = [Check(name, "pass", f"{what} gave the right sum, and workers handed over their batches.")]
    uuids = [rank.gpu_uuid for rank in record.ranks]
    if nodes > 1:
        return checks
    if not on_gpu:
        return [Check("own_gpu", "skip", "The ranks use no GPU."), *checks]
    if len(set(uuids)) < ranks:
        message = f"{count(ranks, 'rank')} ran on {count(len(set(uuids)), 'GPU')}."
        own = Check("own_gpu", "fail", message, "Name each GPU once in CUDA_VISIBLE_DEVICES, where Ray is started.")
    elif not set(uuids) <= nvml_uuids:
        message = "Each rank has a GPU of its own, but NVML does not list it, so the GPU's figures will be null."
        own = Check("own_gpu", "warn", message, "If MIG is on, measure on a whole GPU.")
    else:
        own = Check("own_gpu", "pass", f"Each of {count(ranks, 'rank')} ran a kernel on a GPU of its own.")
    return [own, *checks]


def _remedy(record: TrialRecord, on_gpu: bool, nodes: int) -> str:
    said = f"{record.error} {record.log}"
    if "shared memory" in said or "/dev/shm" in said:
        return "Enlarge /dev/shm: in Docker, with --shm-size=8g or more."
    if "invalid device ordinal" in said or "Duplicate GPU" in said:
        return "Start Ray with no more --num-gpus than CUDA_VISIBLE_DEVICES shows, each named once."
    if nodes > 1:
        variable = "NCCL_SOCKET_IFNAME" if on_gpu else "GLOO_SOCKET_IFNAME"
        return f"Allow all TCP ports between the nodes, and set {variable} to the interface that joins them."
    if on_gpu:
        return "See in `nvidia-smi` that the GPUs are free. If it stalled, try NCCL_P2P_DISABLE=1."
    return "Check GLOO_SOCKET_IFNAME, and that `python -c 'import torch'` works."


def pace_and_stall(record: TrialRecord) -> tuple[float, float]:
    """Seconds a batch and per cent idle, from the second batch on: the first also waits for the start."""
    epochs = [rank.epochs[0] for rank in record.ranks]
    times = timing(epochs, in_lockstep=True)
    return times.steady_seconds / (times.steps - 1), 100 * float(np.max(times.wait_seconds)) / times.steady_seconds


def clocks_check(record: TrialRecord, period_seconds: float) -> Check:
    if record.error:
        return failed_step(record)
    (pace, stall), step = pace_and_stall(record), record.ranks[0].step_alone_seconds or 0
    expected_stall = 100 * max(1 - step / period_seconds, 0)
    message = (
        f"A loader that takes {1000 * period_seconds:.1f} ms a batch was timed at {1000 * pace:.1f} ms. Beside a step "
        f"of {1000 * step:.1f} ms it should stall {expected_stall:.0f}% of the time, and was seen to for {stall:.0f}%."
    )
    if abs(pace / period_seconds - 1) > _PACE_TOLERANCE or abs(stall - expected_stall) > _STALL_TOLERANCE_PCT:
        return Check("clocks", "fail", message, _IDLE)
    return Check("clocks", "pass", message)


def failed_step(record: TrialRecord) -> Check:
    remedy = "See in `nvidia-smi` that the GPU is free." if "out of memory" in str(record.error) else None
    remedy = remedy or "Mend the checks above first. `feedbench run --smoke-test` keeps the whole traceback."
    return Check("clocks", "fail", f"The step {record.model or record.step} failed: {record.error}.", remedy)


def sleep_check(real: list[TrialRecord], imitated: list[TrialRecord]) -> Check:
    """The same loaders, one that keeps the step fed and one that does not, under the real step and under sleep:MS."""
    if failed := next((record for record in imitated if record.error), None):
        return Check("sleep", "fail", f"{failed.step} failed: {failed.error}.", _IDLE)
    pairs = [(pace_and_stall(a), pace_and_stall(b)) for a, b in zip(real, imitated, strict=True)]
    pace_gap = max(abs(b[0] / a[0] - 1) for a, b in pairs)
    stall_gap = max(abs(b[1] - a[1]) for a, b in pairs)
    message = (
        f"--step {imitated[0].step} imitates training {real[0].model} at batch {real[0].cell.batch_size} "
        f"within {pace_gap:.1%} in throughput and {stall_gap:.0f} points of stall."
    )
    if pace_gap > 2 * _PACE_TOLERANCE or stall_gap > _STALL_TOLERANCE_PCT:
        return Check("sleep", "warn", message, "On this machine, measure with --step train.")
    return Check("sleep", "pass", message)
