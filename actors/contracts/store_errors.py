"""What a store's client raises, as one line."""

from collections.abc import Iterator
from http import HTTPStatus

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.secrets import redact


class StoreError(UsageError):
    """A store refused a request, or did not answer. It is no OSError, since fsspec takes those for "absent"."""


def explain(error: BaseException) -> str:
    """One line for any error, with the HTTP status and the store's own code where it has them."""
    if isinstance(error, StoreError):
        return str(error)
    for cause in _causes(error):
        status, code, message = answer_in(cause)
        if status:
            return describe_answer(status, code, message)
    return _one_line(getattr(error, "strerror", None) or str(error) or type(error).__name__)


def answer_in(error: BaseException | None) -> tuple[int | None, str, str]:
    """The HTTP status, the store's code and its message, from an error of botocore, aiohttp, urllib or requests."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        said = response.get("Error", {})
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return status, said.get("Code") or "", said.get("Message") or ""
    status = getattr(error, "status", None) or getattr(response, "status_code", None)
    return status if isinstance(status, int) else None, "", ""


def describe_answer(status: int, code: str, message: str) -> str:
    phrase = next((known.phrase for known in HTTPStatus if known == status), "")
    if not code or code.isdigit():  # an answer with no body
        return f"HTTP {status} {phrase}".strip()
    return _one_line(f"HTTP {status} {code} ({message.rstrip('.')})" if message else f"HTTP {status} {code}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _one_line(text: str) -> str:
    return redact(" ".join(text.split()))
