"""The command's environment variables for storage, hubs and NCCL, on every node of a cluster that it joins."""

import os
import re
from collections.abc import Callable

_FORWARDED = re.compile(
    r"(NCCL|GLOO|FI|TORCH|PYTORCH|AWS(?!_CONTAINER)|S3|FSSPEC|HF|HUGGING_FACE|MOSAICML|LITDATA|RAY_DATA)_.*"
    r"|(?i:(https?|all|no)_proxy)|SSL_CERT_(FILE|DIR)|REQUESTS_CA_BUNDLE|CUDA_LAUNCH_BLOCKING"
)


def forwarding_hook() -> Callable[[], None]:
    """Ray runs it as each of the job's workers starts. Unlike `env_vars`, no dashboard or log shows what it holds.

    It travels by value, and so imports nothing of ours.
    """
    given = {name: value for name, value in os.environ.items() if _FORWARDED.fullmatch(name)}

    def take_the_commands_variables() -> None:
        import socket

        def fits_this_node(name: str, value: str) -> bool:
            """What describes a machine only fills a gap, and only where the node has such a thing."""
            if name.endswith("_IFNAME"):
                wanted = tuple(value.lstrip("=").split(","))
                there = value.startswith("^") or any(found.startswith(wanted) for _, found in socket.if_nameindex())
            elif name == "AWS_PROFILE":
                there = os.path.isdir(os.path.expanduser("~/.aws")) or "AWS_CONFIG_FILE" in given
            elif value.startswith("/"):
                there = os.path.exists(value)
            else:
                return name not in os.environ or not name.upper().endswith(("_HCA", "_PROXY"))
            return there and name not in os.environ

        if "AWS_ACCESS_KEY_ID" in given:  # a node's own token would not go with this key
            os.environ.pop("AWS_SESSION_TOKEN", None)
        os.environ.update({name: value for name, value in given.items() if fits_this_node(name, value)})

    return take_the_commands_variables
