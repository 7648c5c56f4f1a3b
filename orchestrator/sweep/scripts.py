"""A built-in cell's script: the very recipe that was measured, and a call of it with the cell's settings."""

import importlib.util
import os
import pickle
import sys
from pathlib import Path
from pprint import pformat

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.imitation import Imitation
from feedbench.actors.contracts.in_place import InPlace
from feedbench.actors.contracts.manifest import Prepared
from feedbench.actors.contracts.reference import Reference
from feedbench.actors.contracts.trial import TrialSpec
from feedbench.orchestrator.config.paths import in_job_copy

_CALL = '''

def make_loader({parameters}):
    """Right for whatever ranks it is launched with. Call it on each, and `helpers.set_epoch` before every epoch."""
    data = {data}{remark}
    ctx = helpers.loader_context(
        data,
        {pipeline},
        batch_size={spec.cell.batch_size},
        num_workers={spec.cell.num_workers},
        shuffle={spec.shuffle},
        drop_last={spec.drop_last},
        seed={spec.seed},
        options={options},
        torch_threads=1,  # as measured: idle ones spin on the workers' cores. Leave it out to train on the CPU
    )
    return make(ctx)
'''
_MAIN = """

if __name__ == "__main__":
    loader = make_loader()
    for epoch in range(2):
        helpers.set_epoch(loader, epoch)
        print(f"epoch {epoch}: {sum(1 for _ in loader)} batches")
    helpers.wait_for_ranks()
"""


def script(spec: TrialSpec) -> str:
    found = importlib.util.find_spec(spec.loader.source)
    assert found and found.origin and spec.data
    recipe = Path(found.origin).read_text(encoding="utf-8")
    functions = {role: each for role, each in (("transform", spec.transform), ("collate", spec.collate)) if each}
    # One with no name is an argument: a pickle of it could hold anything, secrets too.
    names = {role: repr(name) if (name := _name_of(each)) else role for role, each in functions.items()}
    parameters = ", ".join(role for role, name in names.items() if name == role)
    more = f", collate={names['collate']}" if spec.collate else ""
    more += ', padding="longest"' if spec.padding == "longest" else ""
    pipeline = (
        f"transforms.own({names['transform']}{more})"
        if spec.transform
        else f"transforms.shared(data, seq_len={spec.seq_len}{more})"
    )
    options = pformat(spec.options, width=100, sort_dicts=False).replace("\n", "\n" + " " * 16)
    call = _CALL.format(
        remark=f"  # measured from {Imitation.of(store)}: put the real URI here"
        if (store := spec.cell.storage)
        else "",
        spec=spec,
        data=_data_of(spec.data, spec.seq_len),
        parameters=parameters,
        pipeline=pipeline,
        options=options,
    )
    return (
        recipe.replace("from feedbench.helpers", "from feedbench import helpers, transforms\nfrom feedbench.helpers")
        + call
        + ("" if parameters else _MAIN)
    )


def _data_of(data: Prepared, seq_len: int) -> str:
    if not isinstance(data, InPlace):
        return repr(data.folder)
    fields = data.fields if not data.block_size else {}
    settings = {
        "modality": data.manifest.modality,
        "text_field": fields.get("text") or fields.get("tokens"),
        "label_field": fields.get("label", "none") if data.manifest.modality == "images" else None,
        "image_field": fields.get("image"),
        "seq_len": data.block_size
        or (seq_len if "tokens" in fields and not (data.manifest.seq_len or data.padded_to) else None),
        "tokenizer": data.tokenizer_folder,
        "reads_all_columns": data.reads_all_columns,
    }
    lines = [repr(list(map(storage.absolute, data.manifest.inputs)))]
    lines += [f"{name}={value!r}" for name, value in settings.items() if value]
    names = "        classes=None,  # to train, list the names: a label is then its place in the list\n"
    arguments = "".join(f"        {line},\n" for line in lines) + names * data.has_class_names
    return f"helpers.shards_in_place(\n{arguments}    )"


def _name_of(transform: Reference) -> str | None:
    """As another program can find it. A submitted job's copy will be gone by then, so there it is as it was typed."""
    if not transform.pickled:
        beside = os.path.abspath(f"{transform.source}.py")  # a module that only this working folder has
        source = beside if os.path.isfile(beside) else transform.source
        return transform.label if in_job_copy() else f"{source}:{transform.name}"
    if transform.source:  # it was taken out of a script
        return None
    function = pickle.loads(transform.pickled)
    module = sys.modules.get(getattr(function, "__module__", ""))
    name, file = getattr(function, "__name__", ""), getattr(module, "__file__", None)
    if not file or getattr(module, name, None) is not function:
        return None
    return f"{function.__module__ if '.' in function.__module__ else os.path.abspath(file)}:{name}"
