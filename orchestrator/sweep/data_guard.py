"""The data under a run is the data that was prepared, or no loader is blamed."""

from contextlib import ExitStack

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.manifest import MANIFEST_FILE, Manifest, Prepared, entry_of, open_prepared
from feedbench.actors.loaders import BUILT_IN
from feedbench.analysis.stats.trials import TrialSummary
from feedbench.analysis.text import listed
from feedbench.orchestrator.console import note
from feedbench.orchestrator.plan.plan import Plan
from feedbench.orchestrator.prepare.data_lock import reading
from feedbench.orchestrator.prepare.integrity import corrupt_files

_REPAIR = "Run prepare again, which writes them anew"


class DataGuard:
    def __init__(self, plan: Plan, stack: ExitStack) -> None:
        """Keeps `prepare` from replacing the data until the stack closes, and refuses data that is damaged."""
        self._data = {name: data for name, data in plan.data.items() if data and not data.is_in_place}
        self._formats = {name: plan.formats(name) for name in self._data}
        self._stamps: dict[str, object] = {}
        for name, data in self._data.items():
            stack.enter_context(reading(data.folder))
            if cause := self.replaced(name):
                raise UsageError(f"{cause}. Run the command again.")
            if files := corrupt_files(data, [*self._formats[name], "tokenizer"], only_touched=True):
                raise UsageError(f"{_damage(data, files)}. {_REPAIR}.")

    def replaced(self, dataset: str) -> str | None:
        """Cheap enough to ask after each trial. An object store has no lock to keep a prepare away."""
        if not (data := self._data.get(dataset)):
            return None
        location = f"{data.folder}/{MANIFEST_FILE}"
        try:
            info = storage.filesystem(location).info(location)
            stamp = info.get("ETag"), info.get("mtime"), info.get("ino")
            now = data if self._stamps.get(dataset) == stamp else open_prepared(data.folder)
        except FileNotFoundError:
            now = None
        except (OSError, UsageError):  # storage that is out of order fails the trials with its own cause
            return None
        if not now or not _holds(now.manifest, data.manifest):
            return f"{data.folder} was replaced or removed during the run"
        self._stamps[dataset] = stamp
        return None

    def excuses(self, trials: list[TrialSummary]) -> list[tuple[TrialSummary, str]]:
        """The trials that may have read damaged files. What a failed trial read is checked whole."""
        found = []
        for name, data in self._data.items():
            theirs = [trial for trial in trials if trial.cell.dataset == name and not trial.unfinished]
            suspect = {folder for trial in theirs if _has_failed(trial) for folder in self._read_by(trial)}
            others = {folder for trial in theirs for folder in self._read_by(trial)} - suspect
            if suspect and not data.manifest.checksums:
                note(f"{data.folder} has no checksums to rule out damage. feedbench prepare --force adds them.")
            try:
                files = corrupt_files(data, suspect, only_touched=False) if suspect else []
                files += corrupt_files(data, others, only_touched=not files) if others else []
            except (OSError, UsageError) as error:
                note(f"{data.folder} could not be checked for damage: {storage.explain(error)}")
                continue
            damaged = set(map(entry_of, files))
            found += [(t, f"{_damage(data, files)}. {_REPAIR}") for t in theirs if damaged & self._read_by(t)]
        return found

    def _read_by(self, trial: TrialSummary) -> set[str]:
        built_in = BUILT_IN.get(trial.cell.loader)
        return {"tokenizer", *([built_in.format] if built_in else self._formats.get(trial.cell.dataset, ()))}


def _holds(now: Manifest, before: Manifest) -> bool:
    """A format may have been added."""
    return now.fingerprint == before.fingerprint and before.checksums.items() <= now.checksums.items()


def _has_failed(trial: TrialSummary) -> bool:
    return "out of memory" not in trial.error if trial.error else trial.audit.verdict == "fail"


def _damage(data: Prepared, files: list[str]) -> str:
    return f"files in {data.folder} are gone, or not as prepare wrote them ({listed(files, 3)})"
