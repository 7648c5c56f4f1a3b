"""Where relative paths lead."""

import os

from feedbench.actors.contracts import storage


def in_job_copy() -> bool:
    """Whether we run in the copy that `ray job submit --working-dir` makes, and later deletes."""
    return "/runtime_resources/working_dir_files/" in os.getcwd()


def lasting(location: str) -> str:
    """Where a path that we write to leads. Under `ray job submit`, a relative one leaves the job's temporary copy."""
    if storage.is_remote(location) or os.path.isabs(os.path.expanduser(location)) or not in_job_copy():
        return storage.absolute(location)
    home = storage.absolute(os.environ.get("FEEDBENCH_HOME", "~/feedbench"))
    return storage.absolute(f"{home}/{os.path.normpath(location)}")
