"""A chat as the text that its template makes of it, and the spans of that text that the model is taught to write.

The spans are found by rendering the chat again with a marker in place of each reply. That needs no generation tags, and
suits templates that trim replies, or that treat the last turn differently.
"""

import json
import os
import re
from typing import Any, NamedTuple

from flax_clm.data.reading.rows import Chat, Message
from flax_clm.errors import DataError, one_line

_MARKER = "\ue000reply\ue001"  # private-use characters, which no template trims or escapes
_REPLY = {"role": "assistant", "content": _MARKER}
_DATE = "26 Jul 2024"  # Llama 3.1's default. Later templates would write today's, and so other tokens each day

Span = tuple[int, int]


class Rendered(NamedTuple):
    text: str
    spans: list[Span]
    needs_end_token: bool  # nothing in the text says that the last reply is over


def _shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071


def _names(tools: Any) -> list[str]:
    """Of tools, or of calls to them."""
    functions = [each.get("function", each) for each in tools or [] if isinstance(each, dict)]
    return [str(each["name"]) for each in functions if isinstance(each, dict) and "name" in each]


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.is_missing = not tokenizer.chat_template
        self._closing, self.end_token = ("", None) if self.is_missing else self._find_closing()

    def _render(self, messages: list[Message], chat: Chat | None = None, is_prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=chat and chat.tools,
                tokenize=False,
                add_generation_prompt=is_prompt,
                date_string=_DATE,
            )
        except Exception as error:  # a template may raise anything
            what = f"the chat in {chat.place}" if chat else "a user's message and a reply"
            raise DataError(f"The chat template rejects {what}: {one_line(error)}") from error

    def _find_closing(self) -> tuple[str, int | None]:
        """What follows a reply, up to the token that ends it; and that token, if there is one."""
        question = {"role": "user", "content": "?"}
        at_the_end, before_more = (
            self._render(messages).partition(_MARKER)[2]
            for messages in ([question, _REPLY], [question, _REPLY, question])
        )
        added = {token: id for token, id in self._tokenizer.get_added_vocab().items() if token.strip()}
        longest_first = "|".join(map(re.escape, sorted(added, key=len, reverse=True)))
        if added and (match := re.match(rf"\s*({longest_first})", at_the_end)):
            return match[0], added[match[1]]
        return _shared_start(at_the_end, before_more).rstrip(), None

    def render(self, chat: Chat) -> Rendered:
        if self.is_missing:
            return self._joined(chat)
        text = self._render(chat.messages, chat)
        self._check_nothing_is_lost(chat, text)
        if not chat.replies:
            return Rendered(text, [], False)
        spans = self._quick_spans(chat, text) or [self._span(chat, text, number) for number in chat.replies]

        # What a template adds only to the last reply, such as an empty block of thought, the model must write itself.
        last, (start, end) = chat.replies[-1], spans[-1]
        if last and text.startswith(prompt := self._render(chat.messages[:last], chat, is_prompt=True)):
            is_header = prompt != self._render(chat.messages[:last], chat) if len(prompt) < start else False
            spans[-1] = (len(prompt) if is_header else start, end)

        needs_end_token = self.end_token is None and last == len(chat.messages) - 1
        if needs_end_token:
            spans[-1] = (spans[-1][0], len(text))
        return Rendered(text, spans, needs_end_token)

    def _joined(self, chat: Chat) -> Rendered:
        if not chat.is_plain_pair or chat.messages[0]["role"] == "system":
            raise DataError(
                f"{chat.place} is a chat, but the tokenizer has no chat template. "
                "Pass --chat_template with a Jinja file, or with a model whose template to use."
            )
        text = "".join(message["content"] for message in chat.messages)
        return Rendered(text, [(len(chat.messages[0]["content"]), len(text))] * len(chat.replies), bool(chat.replies))

    def _check_nothing_is_lost(self, chat: Chat, text: str) -> None:
        """Templates skip roles and keys that they don't know. They may rightly drop the reasoning of earlier turns."""
        needed = [(f"the tool {name}", name) for name in _names(chat.tools)]
        for number, message in enumerate(chat.messages):
            whose = f"message {number + 1} ({message['role']})"
            needed += [(f"the tool call in {whose}", name) for name in _names(message.get("tool_calls"))]
            if message["role"] != "assistant" or number in chat.replies[-1:]:
                needed += [(f"text of {whose}", message["content"])]
                needed += [(f"the reasoning of {whose}", str(message.get("reasoning_content", "")))]
        dense, at = "".join(text.split()), 0
        for what, wanted in needed:
            if not wanted or (at := text.find(wanted, max(at, 0))) >= 0:
                continue
            # It may have been trimmed, moved, or written as JSON.
            forms = (wanted, json.dumps(wanted)[1:-1], json.dumps(wanted, ensure_ascii=False)[1:-1])
            if not any("".join(form.split()) in dense for form in forms):
                raise DataError(
                    f"{chat.place}: the chat template leaves out {what}. "
                    "Take that out of the data, or pass a --chat_template that writes it."
                )

    def _marked(self, chat: Chat, numbers: set[int]) -> list[str]:
        """The text around these replies."""
        messages = [_REPLY if number in numbers else message for number, message in enumerate(chat.messages)]
        return self._render(messages, chat).split(_MARKER)

    def _quick_spans(self, chat: Chat, text: str) -> list[Span] | None:
        """From one rendering, if the template copies each reply as it is or trimmed."""
        first, *following = self._marked(chat, set(chat.replies))
        if len(following) != len(chat.replies) or not text.startswith(first):
            return None
        spans, at = [], len(first)
        for number, after in zip(chat.replies, following, strict=True):
            content = chat.messages[number]["content"]
            reply = next((each for each in (content, content.strip()) if text.startswith(each + after, at)), None)
            if reply is None:
                return None
            spans.append((at, at + len(reply) + self._closing_length(after)))
            at += len(reply) + len(after)
        return spans if at == len(text) else None

    def _span(self, chat: Chat, text: str, number: int) -> Span:
        """All that changes with this reply, tool calls and reasoning included."""
        around = self._marked(chat, {number})
        if len(around) != 2:
            raise DataError(f"{chat.place}: can't find message {number + 1} in what the chat template makes of it.")
        before, after = around
        start = len(_shared_start(before, text))
        kept = len(_shared_start(after[::-1], text[start:][::-1]))
        return start, len(text) - min(kept, len(after) - self._closing_length(after))

    def _closing_length(self, after: str) -> int:
        return len(_shared_start(self._closing, after))
