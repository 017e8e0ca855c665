"""Applies a tokenizer's chat template, with a fixed date and with messages in the form that it expects."""

import datetime
import functools
import json
import re
from typing import Any

from flax_clm.data.reading.messages import REASONING_KEYS, Message
from flax_clm.data.reading.rows import Chat
from flax_clm.errors import DataError, explain

_DATE = datetime.datetime(2024, 7, 26)  # Llama 3.1's default; today's date would give other tokens every day
_DATE_STRING = "26 Jul 2024"
_DATE_CODE = re.compile(r"%[-_0^]?[a-zA-Z]")
_TOOL_ROLES = ("function", "function_response", "observation", "tool_response")
_USUAL_ROLES = {"human": "user"} | dict.fromkeys(_TOOL_ROLES, "tool")
_TRIAL_ARGUMENTS = {"trial_key": "trial value"}


class Renderer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._argument_types: dict[str, type | None] = {}  # by template: a tokenizer may have a second one for tools

    def render(self, chat: Chat, is_prompt: bool = False) -> str:
        """Renders a chat from `adapted`. With `is_prompt`, the header of the next reply is added."""
        source = self._source(chat)
        # A template may raise anything.
        with explain(Exception, DataError, f"The chat template rejects the chat in {chat.place}"):
            return self._tokenizer.apply_chat_template(
                chat.messages,
                tools=chat.tools,
                chat_template=_with_stopped_clock(source),
                tokenize=False,
                add_generation_prompt=is_prompt,
                date_string=_DATE_STRING,
            )

    def _source(self, chat: Chat) -> str:
        with explain(ValueError, DataError, f"There is no chat template for {chat.place}"):
            return self._tokenizer.get_chat_template(tools=chat.tools)

    def adapted(self, chat: Chat) -> Chat:
        messages = [self._adapted_message(message, number, chat) for number, message in enumerate(chat.messages, 1)]
        return chat._replace(messages=messages)

    def _adapted_message(self, given: Message, number: int, chat: Chat) -> Message:
        message = dict(given)
        if message["role"] in _USUAL_ROLES and not self._knows(f"""role.{{,20}}['"]{message["role"]}['"]""", chat):
            message["role"] = _USUAL_ROLES[message["role"]]
        if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
            message |= dict.fromkeys(REASONING_KEYS, reasoning)
        # Many templates ask only whether a message has the key, so an empty list would make it a call.
        calls = message.pop("tool_calls", None)
        if not calls and message.get("function_call") and not self._knows(r"""[.'"]function_call\b""", chat):
            calls = [{"type": "function", "function": message.pop("function_call")}]
        if calls:
            if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
                raise DataError(f"{chat.place}: the tool calls of message {number} must be a list of objects.")
            message["tool_calls"] = [self._adapted_call(call, number, chat) for call in calls]
        return message

    def _knows(self, pattern: str, chat: Chat) -> bool:
        return re.search(pattern, self._source(chat)) is not None

    def _adapted_call(self, call: dict[str, Any], number: int, chat: Chat) -> dict[str, Any]:
        """OpenAI writes a call's arguments as a string of JSON, and transformers as an object."""
        if isinstance(call.get("function"), dict):
            return call | {"function": self._adapted_call(call["function"], number, chat)}
        arguments = call.get("arguments")
        wanted = self._argument_type(chat)
        if wanted is str and isinstance(arguments, dict):
            return call | {"arguments": json.dumps(arguments, ensure_ascii=False)}
        if wanted is dict and isinstance(arguments, str):
            return call | {"arguments": _parsed_arguments(arguments, f"{chat.place}: the call in message {number}")}
        return call

    def _argument_type(self, chat: Chat) -> type | None:
        """The form of arguments that the template expects, found by trying both. None if it makes no difference."""
        source = self._source(chat)
        if source not in self._argument_types:
            as_string = json.dumps(_TRIAL_ARGUMENTS)
            from_object, from_string = (self._trial(each, chat) for each in (_TRIAL_ARGUMENTS, as_string))
            # Where a template expects a string, it writes an object as Python does, or not at all.
            is_python = from_object.replace(str(_TRIAL_ARGUMENTS), as_string) == from_string
            wanted = str if is_python or not from_object else dict
            self._argument_types[source] = None if from_object == from_string else wanted
        return self._argument_types[source]

    def _trial(self, arguments: Any, chat: Chat) -> str:
        """The text of a call with these arguments. It is empty if the template rejects them or leaves them out."""
        function = {"name": "trial", "arguments": arguments}
        call = {"id": "123456789", "type": "function", "function": function, **function}  # Mistral's ids have 9 digits
        reply: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
        try:
            text = self.render(chat._replace(messages=[{"role": "user", "content": "?"}, reply]))
        except DataError:
            return ""
        return text if _TRIAL_ARGUMENTS["trial_key"] in text else ""


def _parsed_arguments(text: str, what: str) -> dict[str, Any]:
    try:
        arguments = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise DataError(f"{what} has arguments that aren't a JSON object, as the chat template needs: {text[:60]!r}.")
    return arguments


@functools.lru_cache
def _with_stopped_clock(source: str) -> str:
    """transformers lets no function through to a template, so a macro takes the place of its `strftime_now`."""
    if "strftime_now" not in source:
        return source
    codes = sorted(set(_DATE_CODE.findall(source)))
    filters = "".join(f" | replace({code!r}, {_DATE.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source
