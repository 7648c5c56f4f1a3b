"""Keeps credentials out of whatever is stored or shown."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import quote, quote_plus, unquote

HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"secret|password|passwd|passphrase|credential|authorization|cookie|connection[_-]?string"
    r"|(access|api|private|account|sas|subscription)[_-]?key|(^|[_-])(token|auth|bearer)$|(?-i:[a-z]Token)$"
    r"|[_-](pass|pwd)$|^(?-i:pass|pwd)$",  # not the shell's PWD
    re.IGNORECASE,
)
_SPECIAL_TOKEN = re.compile(r"(^|[_-])(pad|eos|bos|sep|cls|unk|mask)[_-]?token$", re.IGNORECASE)
# People leave a / in a password unescaped. Digits before the first one are a port.
_URL_LOGIN = re.compile(r'(?<=://)([^/\s:@\[]+:(?!\d+/)[^\s"]+|[^/\s]+)@')
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]+) ?= ?("[^"]+"|'[^']+'|[^\s;&]+)""")  # as in a database's address
_URL_QUERY = re.compile(r"(https?://[^\s?'\"]+)\?([^\s'\"]+)")
_A_KEY = re.compile(r"^-*key$|(wandb|license|auth|openai|hf)[._-]?key$", re.IGNORECASE)  # not --text-key
_LOOKS_SECRET = re.compile(r"(hf_|sk-|ghp_|AKIA)[\w-]{16,}")
_DISTINCT_LENGTH = 8  # a shorter value, such as "true", also occurs in ordinary text


def is_secret(name: str) -> bool:
    """A loader's name, such as secret_sauce.py:make, heads its options and is no option itself."""
    return bool(_SECRET_NAME.search(name)) and not _SPECIAL_TOKEN.search(name) and ":" not in name


def _hides(value: Any, name: str) -> bool:
    is_number = type(value) is int and not name.lower().endswith(("token", "pass"))  # an id, or a count
    return is_secret(name) and (isinstance(value, str) or is_number)


def _inner_name(outer: str, key: object) -> str:
    """All that lies below a secret's name is secret."""
    return outer if is_secret(outer) else str(key)


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each single value among nested settings, with the name that decides whether it is secret."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, _inner_name(name, key))
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item, name)
    else:
        yield name, value


def _assigned_secrets(text: str) -> list[str]:
    return [value.strip("\"'") for name, value in _ASSIGNMENT.findall(text) if is_secret(name.lower())]


def secrets_in(settings: Any) -> list[str]:
    found = []
    for name, value in leaves(settings):
        if _hides(value, name):
            found.append(str(value))
        elif isinstance(value, str):
            found += [login.partition(":")[2] or login for login in _URL_LOGIN.findall(value)]
            found += _assigned_secrets(value)
            fields = [field.partition("=")[2] for _, query in _URL_QUERY.findall(value) for field in query.split("&")]
            found += [field for field in fields if len(field) >= _DISTINCT_LENGTH]
    return found


def _spellings(secret: str) -> set[str]:
    """As a program may print it: escaped, in a URL, a line of a key file, or the word after "Bearer"."""
    parts = {part for part in secret.split() if len(part) >= _DISTINCT_LENGTH}
    in_urls = quote(secret, errors="replace"), quote_plus(secret, errors="replace"), unquote(secret)
    return {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], *in_urls, *parts} - {""}


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Hide those secrets, logins and signatures in URLs, and the values of secret environment variables."""
    variables = [value for name, value in os.environ.items() if len(value) >= _DISTINCT_LENGTH and is_secret(name)]
    spellings = {spelling for secret in (*secrets, *variables) for spelling in _spellings(secret)}
    for spelling in sorted(spellings, key=len, reverse=True):
        if len(spelling) >= _DISTINCT_LENGTH:
            text = text.replace(spelling, HIDDEN)
        else:
            text = re.sub(rf"(?<![^\W_]){re.escape(spelling)}(?![^\W_])", HIDDEN, text)
    return _URL_QUERY.sub(rf"\1?{HIDDEN}", _URL_LOGIN.sub(f"{HIDDEN}@", text))


def without_secrets(settings: Any) -> Any:
    """Settings as they may be stored and shown."""
    secrets = [secret for secret in secrets_in(settings) if len(secret) >= _DISTINCT_LENGTH]

    def hidden(value: Any, name: str) -> Any:
        if isinstance(value, dict):
            return {key: hidden(item, _inner_name(name, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [hidden(item, name) for item in value]
        if _hides(value, name):
            return HIDDEN
        return redact(value, secrets + _assigned_secrets(value)) if isinstance(value, str) else value

    return hidden(settings, "")


def secret_arguments(words: Sequence[str]) -> list[str]:
    """The values of a command line's flags that are named as secrets are, as in `--hf-token X` or `wandb.key=X`."""
    found = secrets_in(list(words))
    for word, following in zip(words, [*words[1:], "-"], strict=False):
        name, has_value, value = word.partition("=")
        last = re.split(r"[.]", name.lstrip("-+"))[-1]
        if (is_secret(last) or _A_KEY.search(name)) and (has_value or (name[:1] == "-" and following[:1] != "-")):
            found.append(value if has_value else following)
    return list(filter(None, found + [word for word in words if _LOOKS_SECRET.fullmatch(word)]))


def without_secret_arguments(words: Sequence[str]) -> list[str]:
    secrets = secret_arguments(words)
    return [redact(word, secrets) for word in words]


def was_hidden(name: str, value: Any) -> bool:
    """Whether a value is plainly what `without_secrets` left of it."""
    if not isinstance(value, str):
        return False
    in_url = f"://{HIDDEN}@" in value or value.endswith(f"?{HIDDEN}")
    return (is_secret(name) and value == HIDDEN) or in_url or HIDDEN in _assigned_secrets(value)
