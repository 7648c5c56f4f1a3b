"""A conversation's turns as one text: through the tokenizer's chat template, or plainly."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

TEMPLATE_FILE = "chat_template.jinja"
_SHARE_GPT_ROLES = {"human": "user", "gpt": "assistant"}
_GENERATION_TAG = re.compile(r"({%-?\s*)(end)?generation(\s*-?%})")  # it only marks what the assistant said


@dataclass(frozen=True)
class Chat:
    template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, files: Mapping[str, bytes]) -> "Chat":
        """From a saved tokenizer's files, by name."""
        config = json.loads(files.get("tokenizer_config.json", b"{}"))
        template = files[TEMPLATE_FILE].decode() if TEMPLATE_FILE in files else config.get("chat_template")
        if isinstance(template, list):
            template = next((each["template"] for each in template if each["name"] == "default"), None)
        named = {name: token for name, token in config.items() if name.endswith("_token")}
        tokens = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
        return cls(template, {name: token for name, token in tokens.items() if isinstance(token, str)})

    @property
    def in_words(self) -> str:
        if self.template:
            return "rendered with the tokenizer's chat template"
        return 'rendered plainly, as lines of "role: content", since the tokenizer has no chat template'

    def render(self, turns: list[Any], row: Mapping[str, Any]) -> str:
        """The row may hold `tools` and a `system` prompt beside the turns. Raises ValueError with the cause."""
        messages, tools = [_message(turn, number) for number, turn in enumerate(turns, 1)], row.get("tools")
        if (system := row.get("system")) and isinstance(system, str) and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        if not self.template:
            return "".join(f"{each['role']}: {_plain_content(each)}\n" for each in messages)
        given = {"messages": messages, "tools": tools if isinstance(tools, list) else None, "documents": None}
        template = _compiled(self.template)
        try:
            return template.render(**given, add_generation_prompt=False, **self.special_tokens)
        except Exception as error:  # a template is a program
            raise ValueError(f"is refused by the tokenizer's chat template: {error}") from error


def _message(turn: Any, number: int) -> dict[str, Any]:
    """Arrow gives every turn all the fields that any has, as nulls."""
    message = {name: value for name, value in turn.items() if value is not None} if isinstance(turn, Mapping) else {}
    if "from" in message and "role" not in message:
        role = message.pop("from")
        message["role"] = _SHARE_GPT_ROLES.get(str(role), role)
    if "value" in message and "content" not in message:
        message["content"] = message.pop("value")
    if "role" not in message or not message.keys() & {"content", "tool_calls"}:
        raise ValueError(f"has no role and content, nor from and value, in its turn {number}")
    content = message.get("content", "")
    if isinstance(content, list):
        content = "".join(part.get("text") or "" if isinstance(part, Mapping) else str(part) for part in content)
    return message | {"content": content}


def _plain_content(message: dict[str, Any]) -> str:
    return message["content"] or (_to_json(message["tool_calls"]) if "tool_calls" in message else "")


def _to_json(value: Any, ensure_ascii: bool = False, **how: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **how)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


@lru_cache(1)
def _compiled(template: str) -> Any:
    """With the settings that templates are written for. transformers would import torch to do this."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = _to_json
    jinja.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return jinja.from_string(
        _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if 1") + tag[3], template)
    )
