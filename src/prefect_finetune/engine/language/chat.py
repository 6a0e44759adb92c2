"""Conversations as text, and the places of their answers in it. No marker is ever searched for."""

from typing import Any

from jinja2 import TemplateError

from prefect_finetune.errors import InputError

Messages = list[dict[str, Any]]
Span = tuple[int, int]

_PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role not in ['system', 'user', 'assistant'] %}"
    "{{ raise_exception('its roles are system, user and assistant') }}"
    "{% endif %}"
    "{{ '### ' + message.role.title() + ':\\n' + message.content }}"
    "{{ eos_token + '\\n' if message.role == 'assistant' else '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)


def plain_template(tokenizer: Any) -> str:
    """For a model that has none. It opens with the start token if the tokenizer would."""
    starts = tokenizer.bos_token_id is not None and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    return "{{ bos_token }}" * starts + _PLAIN_TEMPLATE


def _with_content(messages: Messages, index: int, content: str) -> Messages:
    return [*messages[:index], messages[index] | {"content": content}, *messages[index + 1 :]]


def _shared_start(one: str, other: str) -> str:
    pairs = enumerate(zip(one, other, strict=False))
    return one[: next((index for index, (a, b) in pairs if a != b), len(other))]


class Chat:
    def __init__(self, tokenizer: Any, model_name: str) -> None:
        self._tokenizer = tokenizer
        self._template = f'the chat template of "{model_name}"'
        self._checked: set[tuple[str, ...]] = set()
        probe: Messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        self._require_roles(probe)
        after = self._around(probe, 1)[1]
        tokens = tokenizer(after, add_special_tokens=False, return_offsets_mapping=True)
        special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        ends = [
            (after[:end], number)
            for number, (_, end) in zip(tokens["input_ids"], tokens["offset_mapping"], strict=True)
            if number in special - {tokenizer.unk_token_id} or number == tokenizer.eos_token_id
        ]
        self._closer: str
        self._closer, self.end_token_id = ends[0] if ends else (tokenizer.eos_token, tokenizer.eos_token_id)
        """What ends an answer: the template's text up to its first special token, or else the end token."""

    def _render(self, messages: Messages, prompt: bool = False) -> str:
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt))

    def _around(self, messages: Messages, index: int) -> tuple[str, str]:
        """The text before and after one message's content, from where two renderings differ."""
        one, other = (self._render(_with_content(messages, index, content)) for content in "xy")
        before = _shared_start(one, other)
        return before, _shared_start(one[len(before) :][::-1], other[len(before) :][::-1])[::-1]

    def _require_roles(self, messages: Messages) -> None:
        """Many templates pass over a role that they do not know, without a word."""
        roles = tuple(message["role"] for message in messages)
        if roles in self._checked:
            return
        probe: Messages = [{"role": role, "content": "a"} for role in roles]
        order = f"in a row whose roles are {', '.join(roles[:12])}{', ...' * (len(roles) > 12)}"
        remedy = "Rename or remove those messages, or choose a model whose template takes them."
        try:
            text = self._render(probe)
        except (TemplateError, TypeError) as error:
            role = next(role for count, role in enumerate(roles, 1) if self._fails(probe[:count]))
            raise InputError(f'data: {self._template} refuses the role "{role}" {order} ({error}). {remedy}') from None
        for index, role in enumerate(roles):
            if self._render(_with_content(probe, index, "b")) == text:
                raise InputError(f'data: {self._template} would drop the role "{role}" {order}. {remedy}')
        self._checked.add(roles)

    def _fails(self, messages: Messages) -> bool:
        try:
            self._render(messages)
        except (TemplateError, TypeError):
            return True
        return False

    def prompt(self, messages: Messages) -> str:
        """The text that the model continues."""
        self._require_roles(messages)
        return self._render(messages, prompt=True)

    def with_answers(self, messages: Messages) -> tuple[str, list[Span]]:
        """The text up to the end of its last answer, and the characters that the model should write."""
        self._require_roles(messages)
        text, spans = self._render(messages), []
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or index == 0 or message.get("weight") == 0:
                continue
            (before, after), prompt = self._around(messages, index), self._render(messages[:index], prompt=True)
            opening = prompt if before.startswith(prompt) else before
            if not (text.startswith(opening) and text.endswith(after)):
                raise InputError(
                    f"data: {self._template} rewrites the text around the answer {message['content'][:40]!r}, so its "
                    "place is unknown. Remove that row, or choose another model."
                )
            end = len(text) - len(after)
            if index == len(messages) - 1:
                text = text[:end] + self._closer
            spans.append((len(opening), end + len(self._closer) * text.startswith(self._closer, end)))
        return text, spans
