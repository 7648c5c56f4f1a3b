"""Fetches a tokenizer once, on the driver, and saves it so that workers never contact a hub."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

from actors.contracts.errors import UsageError
from actors.contracts.manifest import TokenizerInfo

DEFAULT_TOKENIZER = "gpt2"
_END_TOKENS = ("<|endoftext|>", "</s>", "[SEP]", "<eos>")

# In a process of its own, transformers can be told not to import torch, which would take four times as long.
_SAVE = """
import os, sys
from transformers import AutoTokenizer, PreTrainedTokenizerFast
name, folder = sys.argv[1:]
try:
    if os.path.isfile(name):
        tokenizer = PreTrainedTokenizerFast(tokenizer_file=name)
    elif os.path.isdir(name) and not {"config.json", "tokenizer_config.json"} & set(os.listdir(name)):
        tokenizer = PreTrainedTokenizerFast(tokenizer_file=os.path.join(name, "tokenizer.json"))
    else:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.save_pretrained(folder, legacy_format=False)
except Exception as error:
    print(str(error).strip().partition("\\n")[0])
    sys.exit(1)
"""


def save_tokenizer(name: str, folder: Path) -> None:
    if name.startswith(("/", ".", "~")) and not os.path.exists(os.path.expanduser(name)):
        raise UsageError(f"--tokenizer {name}: no such file or folder.")
    command = [sys.executable, "-P", "-c", _SAVE, os.path.expanduser(name), str(folder)]
    result = subprocess.run(command, env=os.environ | {"USE_TORCH": "0"}, capture_output=True, text=True)
    if result.returncode:
        raise UsageError(
            f"cannot load the tokenizer {name!r}: {result.stdout.strip() or result.stderr.strip()}\n"
            "Without access to the Hugging Face Hub, give --tokenizer a folder that holds a tokenizer.json."
        )


def describe_tokenizer(name: str, folder: Path) -> TokenizerInfo:
    from tokenizers import Tokenizer

    content = (folder / "tokenizer.json").read_bytes()
    tokenizer = Tokenizer.from_buffer(content)
    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    ends = [config.get("eos_token"), config.get("sep_token"), *_END_TOKENS]
    ids = [tokenizer.token_to_id(token) for token in ends if isinstance(token, str)]
    end_of_text = next((token_id for token_id in ids if token_id is not None), None)
    if end_of_text is None:
        raise UsageError(f"the tokenizer {name!r} has no end-of-text token. Set eos_token in its tokenizer_config.json.")
    return TokenizerInfo(
        name=name,
        digest=hashlib.sha256(content).hexdigest(),
        vocab_size=max(tokenizer.get_vocab().values()) + 1,
        end_of_text=end_of_text,
    )
