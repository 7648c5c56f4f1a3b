"""A rank's part in `--check-resume`."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import cloudpickle

from feedbench.actors.contracts.record import RankEpoch
from feedbench.actors.measure.loop import epoch_owner, set_epoch
from feedbench.actors.runtime.messages import Saved, ToRestore, ToSave


class Saver:
    def __init__(self, loader: Any, run_epoch: Callable[..., RankEpoch], describe: Callable[[Exception], str]) -> None:
        self._loader, self._run_epoch, self._describe = loader, run_epoch, describe
        self._saved = Saved(set_epoch_on=epoch_owner(loader)[0])

    def _save(self, name: str) -> None:
        try:
            self._saved.states[name] = cloudpickle.dumps(self._loader.state_dict())
        except NotImplementedError:
            self._saved.not_offered = "its state_dict() is not implemented"
        except Exception as error:
            self._saved.error = f"state_dict() raised {self._describe(error)}"

    def _pass(self, number: int | None, max_batches: int | None, names: dict[Any, str]) -> None:
        """`names` are those of the states to save, by the batches done."""
        done = count(1)

        def after_step() -> None:
            if name := names.get(next(done)):
                self._save(name)

        self._saved.passes.append(self._run_epoch(self._loader, number, max_batches, after_step, None).first(None))

    def unbroken(self, plan: ToSave) -> Saved:
        if not all(callable(getattr(self._loader, name, None)) for name in ("state_dict", "load_state_dict")):
            return Saved(not_offered="the loader has no state_dict() and load_state_dict()")
        first, later = ({plan.after: f"first-{epoch}", 2 * plan.after: f"further-{epoch}"} for epoch in range(2))
        if not plan.has_end or isinstance(self._loader, Iterator):
            self._pass(0, None if plan.has_end else plan.batches, first)
        else:
            self._pass(0, None, first | {plan.batches: "last_batch"})
            self._save("after_end")
            self._pass(1, None, later)
        return self._saved

    def restore(self, plan: ToRestore) -> Saved:
        if plan.epoch is not None:
            set_epoch(self._loader, plan.epoch)
        self._loader.load_state_dict(cloudpickle.loads(plan.state))
        for place, (number, max_batches) in enumerate(plan.passes):
            self._pass(number, max_batches, {} if place else {plan.save_after: "second"})
        return self._saved
