"""Whether a node has the room, the limits and the libraries that trials need."""

from collections.abc import Iterator

from packaging.requirements import Requirement

from feedbench.actors.contracts.health import NodeFacts
from feedbench.analysis.health.check import Check
from feedbench.analysis.text import listed, size

_LEAST_SHM_BYTES = 1 << 29  # for each rank: four workers' queues of 64 float images take about 0.4 GB
_LEAST_OPEN_FILES, _AMPLE_OPEN_FILES = 1024, 8192
_LEAST_SCRATCH_BYTES = 1 << 30


def room_checks(facts: NodeFacts) -> Iterator[Check]:
    needed = _LEAST_SHM_BYTES * max(facts.visible_gpus, 1)
    if facts.shm_free_bytes is None:
        yield Check("shm", "skip", "This system has no /dev/shm.")
    elif facts.shm_free_bytes < needed:
        message = f"/dev/shm has {size(facts.shm_free_bytes)} free, and workers' batches of images need {size(needed)}."
        remedy = "Start Docker with --shm-size=8g or more. In Kubernetes, mount a memory-backed emptyDir there."
        yield Check("shm", "fail", message, remedy)
    else:
        yield Check("shm", "pass", f"/dev/shm has {size(facts.shm_free_bytes)} free.")

    message = f"A process may have {facts.open_files:,} files open."
    if facts.open_files < _AMPLE_OPEN_FILES:
        remedy = (
            "Ray and many workers can need more. Raise the hard limit to 65536: nofile in /etc/security/limits.conf, "
            "systemd's LimitNOFILE, or Docker's --ulimit nofile=65536:65536."
        )
        yield Check("open_files", "fail" if facts.open_files < _LEAST_OPEN_FILES else "warn", message, remedy)
    else:
        yield Check("open_files", "pass", message)

    message = f"{facts.scratch}, where loaders keep their caches, has {size(facts.scratch_free_bytes)} free."
    if facts.scratch_free_bytes < _LEAST_SCRATCH_BYTES:
        yield Check("scratch", "fail", message, "Make room, or set TMPDIR to a larger local disk.")
    else:
        yield Check("scratch", "pass", message)


def supported_versions(versions: dict[str, str], requirements: list[Requirement]) -> Check:
    problems = [
        f"{each.name} {versions[each.name]} is not {each.specifier}"
        if each.name in versions
        else f"{each.name} is missing"
        for each in requirements
        if each.name not in versions or not each.specifier.contains(versions[each.name], prereleases=True)
    ]
    if problems:
        message = f"What uses these libraries may not run: {listed(problems, len(problems))}."
        return Check("libraries", "warn", message, "Install the pinned ones: pip install --no-deps -r requirements.txt")
    return Check(
        "libraries", "pass", f"The {len(requirements)} libraries that bear on results have supported versions."
    )


def same_versions(theirs: dict[str, str], drivers: dict[str, str]) -> Check:
    """A head with no GPU may well have another build of the same release, and another kernel."""

    def release(versions: dict[str, str], name: str) -> str:
        return versions.get(name, "missing").partition("+")[0]

    differences = [
        f"{name} is {release(theirs, name)}, and {release(drivers, name)} on the driver"
        for name in drivers
        if name not in ("system", "python") and release(theirs, name) != release(drivers, name)
    ]
    if differences:
        message = f"Results are recorded under the driver's versions, but here {'; '.join(differences)}."
        return Check("libraries", "fail", message, "Install the same requirements.txt on every node.")
    return Check("libraries", "pass", "The libraries are the driver's.")
