"""Keeps credentials out of whatever is stored or shown."""

import os
import re

SECRET_NAME = re.compile(
    r"secret|password|passwd|credential|(access|api|private)[_-]?key|(^|[_-])token$", re.IGNORECASE
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s@]+@")
_URL_QUERY = re.compile(r"(https?://[^\s?'\"]+)\?[^\s'\"]+")
_SHORTEST_SECRET = 8  # shorter values, such as "1" or "true", would blank out ordinary text
HIDDEN = "***"


def redact(text: str) -> str:
    """Hide logins and signatures in URLs, and the values of this process's secret environment variables."""
    text = _URL_QUERY.sub(rf"\1?{HIDDEN}", _URL_LOGIN.sub(f"{HIDDEN}@", text))
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and SECRET_NAME.search(name):
            text = text.replace(value, HIDDEN)
    return text
