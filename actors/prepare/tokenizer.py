"""Fetches a tokenizer once, on the driver, and saves it so that workers never contact a hub."""

import errno
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.manifest import TokenizerInfo
from feedbench.actors.modalities.chat import TEMPLATE_FILE

DEFAULT_TOKENIZER = "gpt2"
_PLAIN_CONFIG = b'{"tokenizer_class": "PreTrainedTokenizerFast"}'
_END_TOKENS = ("<|endoftext|>", "</s>", "[SEP]", "<eos>")

# In a process of its own, transformers can be told not to import torch, which would take four times as long.
_FETCH = """
import sys
from transformers import AutoTokenizer
try:
    tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=False)
    tokenizer.save_pretrained(sys.argv[2], legacy_format=False)
except Exception as error:
    print(str(error).strip().partition("\\n")[0])
    sys.exit(1)
"""


def tokenizer_file(name: str) -> Path | None:
    """The tokenizer.json that --tokenizer names, if it names one on this machine."""
    path = Path(name).expanduser()
    file = path / "tokenizer.json" if path.is_dir() else path
    return file if file.is_file() else None


def save_tokenizer(name: str, folder: Path) -> None:
    """Leaves tokenizer.json and tokenizer_config.json in the folder."""
    if file := tokenizer_file(name):
        (folder / "tokenizer.json").write_bytes(file.read_bytes())
        config = file.with_name("tokenizer_config.json")
        (folder / config.name).write_bytes(config.read_bytes() if config.exists() else _PLAIN_CONFIG)
        if (template := file.with_name(TEMPLATE_FILE)).exists():
            (folder / TEMPLATE_FILE).write_bytes(template.read_bytes())
        return
    if name.startswith(("/", ".", "~")) and not Path(name).expanduser().exists():
        raise UsageError(f"--tokenizer {name}: no such file or folder.")
    command = [sys.executable, "-P", "-c", _FETCH, os.path.expanduser(name), str(folder)]
    result = subprocess.run(command, env=os.environ | {"USE_TORCH": "0"}, capture_output=True, text=True)
    if result.returncode and os.strerror(errno.ENOSPC) in result.stdout:
        raise UsageError(f"no room to save the tokenizer {name!r}. Make room in {folder.parent} and in HF_HOME.")
    if result.returncode:
        raise UsageError(
            f"cannot load the tokenizer {name!r}: {result.stdout.strip() or result.stderr.strip()}\n"
            "Without access to the Hugging Face Hub, give --tokenizer a folder that holds a tokenizer.json."
        )


def settle_tokenizer(name: str, folder: Path) -> TokenizerInfo:
    """Check the saved tokenizer, and take out any truncation or padding that was saved with it."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(file := str(folder / "tokenizer.json"))
        config = json.loads((folder / "tokenizer_config.json").read_bytes())
    except Exception as error:  # tokenizers raises plain Exception
        raise UsageError(f"cannot load the tokenizer {name!r}: {error}.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    Path(file).write_bytes(tokenizer.to_str().encode())  # its own `save` hides the errno of a full disk
    ends = [config.get("eos_token"), config.get("sep_token"), *_END_TOKENS]
    ids = [tokenizer.token_to_id(token["content"] if isinstance(token, dict) else token) for token in ends if token]
    end_of_text = next((token_id for token_id in ids if token_id is not None), None)
    if end_of_text is None:
        raise UsageError(f"the tokenizer {name!r} has no end-of-text token. Set eos_token in tokenizer_config.json.")
    return TokenizerInfo(
        name=name,
        digest=hashlib.sha256(Path(file).read_bytes()).hexdigest(),
        vocab_size=max(tokenizer.get_vocab().values()) + 1,
        end_of_text=end_of_text,
    )
