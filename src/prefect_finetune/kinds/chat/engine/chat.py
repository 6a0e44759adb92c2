"""Conversations as text to learn from. Each answer follows the very prompt that the model gets when it is asked."""

import copy
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenizers import AddedToken

from prefect_finetune.errors import InputError
from prefect_finetune.kinds.chat.calls import Call, Tool, calls_in
from prefect_finetune.kinds.chat.engine.parsing import parse_calls
from prefect_finetune.kinds.chat.engine.template import (
    END_THINK,
    THINK,
    Messages,
    Template,
    example_call,
    split_reasoning,
)

Span = tuple[int, int]

_BREAK = "\ufdd0"
"""No token spans this character, and it gives none itself. Unicode sets it aside for a program's own use."""
_NO_REASONING = re.compile(rf"{_BREAK}?\s*({THINK})?\s*{END_THINK}\s*")


@dataclass(frozen=True)
class Transcript:
    text: str
    answers: list[Span]
    """The characters that the model should write."""

    @property
    def scored(self) -> list[Span]:
        """The answers without an empty reasoning block, which says nothing of an answer's worth."""
        blocks = ((_NO_REASONING.match(self.text, start, end), start, end) for start, end in self.answers)
        return [(block.end() if block else start, end) for block, start, end in blocks]


def _opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK)


class Chat:
    def __init__(self, tokenizer: Any, model_name: str) -> None:
        self._tokenizer = tokenizer
        self._template = Template(tokenizer, model_name)
        special = {n: token.content for n, token in tokenizer.added_tokens_decoder.items() if token.special}
        markers = [each for each in special.values() if len(each) > 1 and each not in (THINK, END_THINK)]
        self._markers = re.compile("|".join(map(re.escape, markers)) or _BREAK)
        self._special = tuple(markers)
        after = self._template.after_answer
        tokens = tokenizer(after, add_special_tokens=False, return_offsets_mapping=True)
        ends = [
            (after[:end], number)
            for number, (_, end) in zip(tokens["input_ids"], tokens["offset_mapping"], strict=True)
            if number in special.keys() - {tokenizer.unk_token_id} or number == tokenizer.eos_token_id
        ]
        self._closer: str
        self._closer, self.end_token_id = ends[0] if ends else (tokenizer.eos_token, tokenizer.eos_token_id)
        """What ends an answer: the template's text up to its first special token, or else the end token."""

    @cached_property
    def _breaking_tokenizer(self) -> Any:
        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.add_tokens(AddedToken(_BREAK, normalized=False))
        return tokenizer

    def encode(self, texts: list[str]) -> list[list[tuple[int, Span]]]:
        """Each text's tokens, with their characters."""
        breaks = any(_BREAK in text for text in texts)
        tokenizer = self._breaking_tokenizer if breaks else self._tokenizer
        encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        dropped = tokenizer.convert_tokens_to_ids(_BREAK) if breaks else None
        rows = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        return [[token for token in zip(*row, strict=True) if token[0] != dropped] for row in rows]

    def _as_text(self, messages: Messages) -> Messages:
        """A special token that a message spells out is broken, so that it stays text."""
        self._template.require_roles(messages)
        return list(map(self._broken, messages))

    def _broken(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._broken(key): self._broken(each) for key, each in value.items()}
        if isinstance(value, str):
            return self._markers.sub(lambda marker: _BREAK.join([marker[0][0], marker[0][1:]]), value)
        return list(map(self._broken, value)) if isinstance(value, list) else value

    def prompt(self, messages: Messages) -> list[int]:
        """The tokens that the model continues."""
        return [token for token, _ in self.encode([self._template.render(self._as_text(messages), prompt=True)])[0]]

    def transcripts(self, messages: Messages) -> list[Transcript]:
        """One for the whole conversation, and more for answers that the template rewrites once others follow."""
        messages = self._as_text(messages)
        learned = [
            n for n, each in enumerate(messages) if n and each["role"] == "assistant" and each.get("weight") != 0
        ]
        prompts = {index: self._template.render(messages[:index], prompt=True) for index in learned}
        found = []
        while prompts:
            last, prompt = prompts.popitem()
            text = prompt + self._answer(messages[: last + 1], prompt)
            spans = []
            for index, earlier in list(prompts.items()):
                if "tool_calls" in messages[index]:
                    whole = earlier + self._answer(messages[: index + 1], earlier)
                    if prompt.startswith(whole):
                        spans.append((len(earlier), len(whole)))
                        del prompts[index]
                    continue
                after = self._template.around(messages[:last], index, prompt=True)[1]
                end = len(prompt) - len(after)
                intact = prompt.startswith(earlier) and prompt.endswith(after) and not _opens_reasoning(earlier)
                if intact and split_reasoning(messages[index]["content"])[0] in prompt[len(earlier) : end]:
                    spans.append((len(earlier), end + len(self._closer) if after.startswith(self._closer) else end))
                    del prompts[index]
            found.append(Transcript(text, [*spans, (len(prompt), len(text))]))
        return found[::-1]

    def plain(self, text: str) -> Transcript:
        """A text that is learned whole. It may be a rendered conversation, so its special tokens are meant."""
        tokenizer = self._tokenizer
        start = tokenizer.bos_token if tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id else ""
        end = "" if text.rstrip().endswith((tokenizer.eos_token, self._closer)) else tokenizer.eos_token
        text = start + text.removeprefix(start) + end
        return Transcript(text, [(0, len(text))])

    def _answer(self, messages: Messages, prompt: str) -> str:
        """What the model should write after the prompt: the template's own form, unless that loses either."""
        template = self._template
        content = messages[-1]["content"]
        reasoning, reply = split_reasoning(content)
        if reasoning and prompt.rstrip().endswith(self._reasoning_ends):
            raise InputError(
                f"data: the answer {reply[:40]!r} comes with reasoning, and {template.name} closes the reasoning in "
                "its prompt. Set enable_thinking=true, or remove the reasoning."
            )
        if "tool_calls" in messages[-1]:
            return self._call(messages, prompt, reasoning)
        text = template.render(messages)
        after = template.around(messages, len(messages) - 1)[1]
        written = text[len(prompt) : len(text) - len(after)]
        intact = text.startswith(prompt) and text.endswith(after) and reasoning in written and reply.strip() in written
        if not _opens_reasoning(prompt):
            as_given = content if reasoning else reply
            return (written if intact else as_given) + self._closer
        if not intact:
            gap = prompt.rpartition(THINK)[2]
            written = f"{reasoning}{gap}{END_THINK}{gap}{gap}{reply}"
        return _BREAK + written + self._closer  # or the prompt's last token could merge with the next, as in "></"

    def _call(self, messages: Messages, prompt: str, reasoning: str) -> str:
        """Only the template knows how a call is written, so there is no other form to fall back on."""
        template = self._template
        before = prompt
        opening = ""
        text = template.render(messages)
        after = template.after_answer
        if not text.startswith(prompt):  # the prompt starts a reasoning that the template leaves out of its history
            before = template.around([*messages[:-1], {"role": "assistant"}], len(messages) - 1)[0]
            gap = prompt.rpartition(THINK)[2]
            opening = f"{reasoning}{gap}{END_THINK}{gap}{gap}" if _opens_reasoning(prompt) else ""
        written = opening + text[len(before) :]
        if not text.startswith(before) or reasoning not in written:
            raise InputError(
                f"data: {template.name} would drop the reasoning beside a call. Set enable_thinking=true, or remove it."
            )
        if written.endswith(after):
            written = written.removesuffix(after) + self._closer
        else:  # gpt-oss ends a call with a token of its own
            written = written.rstrip() + ("" if written.rstrip().endswith(self._special) else self._closer)
        return _BREAK + written if _opens_reasoning(prompt) else written

    @cached_property
    def _example(self) -> str:
        """A call as the model should write it, or nothing if its template has none."""
        with suppress(InputError):
            (transcript,) = self.transcripts(example_call())
            return transcript.text[slice(*transcript.answers[0])].replace(_BREAK, "")
        return ""

    @property
    def end_token_ids(self) -> list[int]:
        """Some models end a call with another token than an answer."""
        return [self.end_token_id, *(token for token, _ in self.encode([self._example])[0][-1:])]

    @property
    def can_read_calls(self) -> bool:
        question, answer = example_call()
        return parse_calls(self._example.rpartition(END_THINK)[2], question["tools"]) == calls_in(answer)

    def calls(self, prompt: list[int], written: list[int], tools: list[Tool]) -> list[Call]:
        """The calls in what a model wrote after its reasoning."""
        text = self._tokenizer.decode(written, clean_up_tokenization_spaces=False)
        if END_THINK not in text and (THINK in text or _opens_reasoning(self._tokenizer.decode(prompt))):
            return []
        return parse_calls(text.rpartition(END_THINK)[2], tools)

    @property
    def _reasoning_ends(self) -> tuple[str, ...]:
        marks = self._template.reasoning_marks
        return END_THINK, *filter(None, [marks[1].strip()] if marks else [])

    def reply(self, prompt: list[int], written: list[int]) -> str | None:
        """What a model wrote after its reasoning, or None if it never got that far."""
        template = self._template
        options = {"clean_up_tokenization_spaces": False}
        text = self._tokenizer.decode(written, **options)
        marks = template.reasoning_marks
        # gpt-oss has words before a reply, with or without reasoning.
        ends = [end for end in (*self._reasoning_ends, template.before_answer.strip()) if end and end in text]
        starts = tuple(filter(None, [THINK, marks[0].strip() if marks else ""]))
        if ends:
            written = self._tokenizer.encode(text.partition(ends[0])[2].lstrip(), add_special_tokens=False)
        elif text.lstrip().startswith(starts) or _opens_reasoning(self._tokenizer.decode(prompt)):
            return None
        return str(self._tokenizer.decode(written, skip_special_tokens=True, **options))
