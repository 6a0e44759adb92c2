"""A tokenizer's chat template, asked what it does by rendering it. No marker is searched for in a user's text."""

import json
import re
from collections.abc import Iterator
from datetime import date
from functools import partial
from typing import Any

from jinja2 import TemplateError

from prefect_finetune.errors import InputError
from prefect_finetune.kinds.chat.calls import Message

Messages = list[Message]

THINK, END_THINK = "<think>", "</think>"
_SWITCHES = ("enable_thinking", "thinking")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_TODAY = date(2024, 7, 26)
"""For templates that state the date, since tokens and scores are cached. It is the one that Llama 3 falls back on."""
_QUESTION: Messages = [{"role": "user", "content": "a"}]
_FAILURES = (TemplateError, TypeError, AttributeError, ValueError)


def example_call(name: str = "look_up", value: str = "a, b") -> Messages:
    """A question with a tool, and its call."""
    properties = {"text": {"type": "string", "description": "A"}, "count": {"type": "integer", "description": "B"}}
    tool = {"name": "look_up", "description": "C", "parameters": {"type": "object", "properties": properties}}
    call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": {"text": value, "count": 2}}}
    return [
        _QUESTION[0] | {"tools": [{"type": "function", "function": tool}]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]


_PLAIN_TEMPLATE = (
    "{% for tool in tools or [] %}{{ '### Tool:\\n' + tool.function | tojson + '\\n' }}{% endfor %}"
    "{% for message in messages %}"
    "{% if message.role not in ['system', 'user', 'assistant', 'tool'] %}"
    "{{ raise_exception('its roles are system, user, assistant and tool') }}"
    "{% endif %}"
    "{{ '### ' + ('Result' if message.role == 'tool' else message.role.title()) + ':\\n' + message.content }}"
    "{% for call in message.tool_calls %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}"
    "{{ eos_token + '\\n' if message.role == 'assistant' else '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)


def plain_template(tokenizer: Any) -> str:
    """Make a template for a model that has none. It opens with the start token if the tokenizer would."""
    starts = tokenizer.bos_token_id is not None and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    return "{{ bos_token }}" + _PLAIN_TEMPLATE if starts else _PLAIN_TEMPLATE


def with_fixed_date(template: str) -> str:
    return _DATE.sub(lambda call: repr(_TODAY.strftime(call[2])), template)


def set_thinking(tokenizer: Any, enabled: bool, model_name: str) -> None:
    """Change the template's default. It is stored with the model, so whatever serves it prompts as training did."""
    render = partial(Template(tokenizer, model_name).render, _QUESTION, True)
    switch = next((name for name in _SWITCHES if render(**{name: True}) != render(**{name: False})), None)
    if not switch:
        raise InputError(f'enable_thinking: the chat template of "{model_name}" has no such switch. Leave it out.')
    template = f"{{% set {switch} = {switch} | default({enabled}) %}}\n{tokenizer.get_chat_template()}"
    named = isinstance(tokenizer.chat_template, dict)
    tokenizer.chat_template = tokenizer.chat_template | {"default": template} if named else template


def split_reasoning(answer: str) -> tuple[str, str]:
    """The reasoning that an answer starts with, if any, and the reply."""
    match = re.match(rf"\s*{THINK}(.*?){END_THINK}\s*", answer, re.DOTALL)
    return (match[1].strip(), answer[match.end() :]) if match else ("", answer)


def _with_content(messages: Messages, index: int, content: str) -> Messages:
    return [*messages[:index], messages[index] | {"content": content}, *messages[index + 1 :]]


def _shared_start(one: str, other: str) -> str:
    pairs = enumerate(zip(one, other, strict=False))
    return one[: next((index for index, (a, b) in pairs if a != b), len(other))]


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    return call | {
        "function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
    }


def _as_probe(message: Message) -> Message:
    """Keep only a message's shape, so that all rows of one shape need one check."""
    question, answer = example_call()
    probe = {"role": message["role"], "content": "a"}
    if "tools" in message:
        probe["tools"] = question["tools"][: len(message["tools"])]
    if "tool_calls" in message:
        probe["tool_calls"] = [answer["tool_calls"][0] | {"id": call["id"]} for call in message["tool_calls"]]
        probe["content"] = "a" if split_reasoning(message["content"])[1].strip() else ""
    return probe | ({"tool_call_id": message["tool_call_id"], "name": "look_up"} if "tool_call_id" in message else {})


def _changes(probe: Message) -> Iterator[tuple[str, Message]]:
    """Yield each part of a message, with a change to it that the text must show."""
    if tools := probe.get("tools"):
        yield "the tools", {"tools": [tools[0] | {"function": tools[0]["function"] | {"description": "b"}}]}
    if "tool_calls" in probe:
        for other in (example_call(name="other"), example_call(value="b")):
            *first, last = probe["tool_calls"]
            yield (
                "a call of a tool",
                {"tool_calls": [*first, last | {"function": other[1]["tool_calls"][0]["function"]}]},
            )
    if probe["content"]:
        yield "the text beside a call" if "tool_calls" in probe else f'the role "{probe["role"]}"', {"content": "b"}


class Template:
    def __init__(self, tokenizer: Any, model_name: str) -> None:
        self._tokenizer = tokenizer
        sources = tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[])  # it may have one for tools
        self._sources = list(map(with_fixed_date, sources))
        self._arguments_as_text = False
        self.name = f'the chat template of "{model_name}"'
        self._checked: set[Any] = set()
        self.reasoning_marks: tuple[str, str] | None = None
        """What it writes before and after reasoning, if it takes that as a field of a message."""
        probe: Messages = [*_QUESTION, {"role": "assistant", "content": "\x02"}]
        self.require_roles(probe)
        prompt = self.render(_QUESTION, prompt=True)
        before, self.after_answer = self.around(probe, 1)
        self.before_answer = before[len(_shared_start(before, prompt)) :]
        """What a model writes before an answer that has no reasoning."""
        reasoned = self.render([*_QUESTION, probe[1] | dict.fromkeys(_REASONING_FIELDS, "\x01")])
        if marks := re.match("(.*)\x01(.*)\x02", reasoned[len(_shared_start(reasoned, prompt)) :], re.DOTALL):
            self.reasoning_marks = marks[1], marks[2]
        self._arguments_as_text = self._fails(example_call())  # as DeepSeek V3's wants them

    def _in_own_form(self, message: Message) -> Message:
        reasoning, reply = split_reasoning(message["content"])
        message = {key: value for key, value in message.items() if key != "tools"}
        if self._arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = list(map(_with_text_arguments, message["tool_calls"]))
        if message["role"] != "assistant" or not self.reasoning_marks or reply == message["content"]:
            return message
        return message | {"content": reply} | dict.fromkeys(_REASONING_FIELDS if reasoning else (), reasoning)

    def render(self, messages: Messages, prompt: bool = False, **variables: Any) -> str:
        text: str = self._tokenizer.apply_chat_template(
            list(map(self._in_own_form, messages)),
            tokenize=False,
            add_generation_prompt=prompt,
            tools=messages[0].get("tools") or None,
            chat_template=self._sources["tools" in messages[0]],
            **variables,
        )
        return text

    def around(self, messages: Messages, index: int, prompt: bool = False) -> tuple[str, str]:
        """The text before and after one message's content, from where two renderings differ."""
        one, other = (self.render(_with_content(messages, index, content), prompt) for content in "xy")
        before = _shared_start(one, other)
        return before, _shared_start(one[len(before) :][::-1], other[len(before) :][::-1])[::-1]

    def require_roles(self, messages: Messages) -> None:
        """Many templates pass over a role or a field that they do not know, without a word."""
        probe = list(map(_as_probe, messages))
        shape = json.dumps(probe)
        if shape in self._checked:
            return
        roles = [message["role"] for message in messages]
        order = f"in a row whose roles are {', '.join(roles[:12])}{', ...' if roles[12:] else ''}"
        remedy = "Rename or remove those messages, or choose a model whose template takes them."
        try:
            text = self.render(probe)
        except _FAILURES as error:
            failed = next(message for count, message in enumerate(probe, 1) if self._fails(probe[:count]))
            what = "the calls of tools" if "tool_calls" in failed else f'the role "{failed["role"]}"'
            raise InputError(f"data: {self.name} refuses {what} {order} ({error}). {remedy}") from None
        for index, message in enumerate(probe):
            for what, change in _changes(message):
                if self.render([*probe[:index], message | change, *probe[index + 1 :]]) == text:
                    raise InputError(f"data: {self.name} would drop {what} {order}. {remedy}")
        self._checked.add(shape)

    def _fails(self, messages: Messages) -> bool:
        try:
            self.render(messages)
        except _FAILURES:
            return True
        return False
