"""Who may use a local file or folder: its owner, group, mode and ACLs."""

import os
import stat
from contextlib import suppress
from pathlib import Path

_ACCESS_ACL, _DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
_ACLS = (_ACCESS_ACL, _DEFAULT_ACL, "system.nfs4_acl")


def copy_permissions(model: str | Path, target: str | Path) -> None:
    """As far as this user may, and the file system has them. Only root can give a file away."""
    status = os.stat(model)
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.chown(target, owner, group)
    with suppress(OSError):
        os.chmod(target, stat.S_IMODE(status.st_mode))
    wanted, present = _acls(model), _acls(target)
    for name in wanted | present:
        with suppress(OSError):
            if name in wanted:
                os.setxattr(target, name, os.getxattr(model, name))
            else:
                os.removexattr(target, name)


def hands_down(folder: str) -> bool:
    """Whether a folder decides the group or the ACL of what is made in it."""
    return bool(os.stat(folder).st_mode & stat.S_ISGID) or _DEFAULT_ACL in _acls(folder)


def _acls(path: str | Path) -> set[str]:
    try:
        return set(os.listxattr(path)).intersection(_ACLS)
    except (OSError, AttributeError):  # only Linux has the call
        return set()
