"""Stored conversations, the scores of their calls of tools, and the answers that an evaluation keeps.

In a row that has tools or calls, the first message has the key `tools`, and the label is a whole message as JSON.
"""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any, TypedDict

import regex

from prefect_finetune.spec.references import Record

Message = dict[str, Any]
Tool = dict[str, Any]
"""Both are JSON, as chat templates take it."""
ANSWERS_FILE = "answers.json"
CALLS_FILE = "calls.json"
METRICS = ("right_tool", "valid_arguments", "exact_arguments")
ACCURACY = "accuracy"
"""On multiple-choice questions. Their first message has the key `choices`, and their label is the right one."""
_PATTERN_SECONDS = 1


class Call(TypedDict):
    name: str
    arguments: dict[str, Any]


def stored_row(messages: list[Message]) -> tuple[str, str]:
    *prompt, answer = messages
    label = json.dumps(answer, ensure_ascii=False) if "tools" in prompt[0] else answer["content"]
    return json.dumps(prompt, ensure_ascii=False), label


def conversation(prompt: str, label: str) -> list[Message]:
    """The reverse of `stored_row`."""
    messages = json.loads(prompt)
    return [*messages, json.loads(label) if "tools" in messages[0] else {"role": "assistant", "content": label}]


def calls_in(message: Message) -> list[Call]:
    return [each["function"] for each in message.get("tool_calls", ())]


def text_of(message: Message) -> str:
    calls = (json.dumps(call, ensure_ascii=False) for call in calls_in(message))
    return "\n".join(filter(None, [message["content"], *calls]))


def _match_in_time(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Exception]:
    """Python's own `re`, which jsonschema would use, cannot be stopped while it backtracks."""
    from jsonschema import ValidationError

    try:
        if isinstance(value, str) and not regex.search(pattern, value, timeout=_PATTERN_SECONDS):
            yield ValidationError("it does not match the pattern")
    except TimeoutError:
        raise TimeoutError(pattern) from None


def _checkable(schema: Any) -> Any:
    """Leave out the keywords through which jsonschema would still reach `re`, and those that depend on them."""
    if isinstance(schema, list):
        return list(map(_checkable, schema))
    if not isinstance(schema, dict):
        return schema
    left_out = {"$schema"}
    if "patternProperties" in schema:
        left_out |= {"patternProperties", "additionalProperties", "unevaluatedProperties"}
    return {key: _checkable(value) for key, value in schema.items() if key not in left_out}


@cache
def _validator() -> Any:
    from jsonschema import Draft202012Validator, validators

    return validators.extend(Draft202012Validator, {"pattern": _match_in_time})  # type: ignore[no-untyped-call]


def fits_its_tool(call: Call, tools: list[Tool]) -> bool:
    """Whether the tool is on offer, and the arguments fit its schema. A reference to elsewhere is not followed.

    A pattern that backtracks raises TimeoutError.
    """
    from referencing import Registry

    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
    if call["name"] not in schemas:
        return not tools
    try:
        return bool(_validator()(_checkable(schemas[call["name"]]), registry=Registry()).is_valid(call["arguments"]))
    except TimeoutError:
        raise
    except Exception:  # a broken schema can raise almost anything, and the reader has warned of it
        return False


def is_valid(call: Call, tools: list[Tool]) -> bool:
    try:
        return fits_its_tool(call, tools)
    except TimeoutError:  # a pattern backtracks on what it does not match
        return False


def call_scores(wanted: list[Call], given: list[Call], tools: list[Tool]) -> dict[str, bool]:
    """The order of several calls does not count."""
    return {
        "right_tool": sorted(call["name"] for call in given) == sorted(call["name"] for call in wanted),
        "valid_arguments": bool(given) and all(is_valid(call, tools) for call in given),
        "exact_arguments": len(given) == len(wanted)
        and all(given.count(call) == wanted.count(call) for call in wanted),
    }


class Comparison(Record):
    """What a language model answered to one row, beside its base model."""

    idx: int
    prompt: str
    reference: str
    answer: str
    base_answer: str | None = None


class CallComparison(Comparison):
    """The same at a row's first call of a tool."""

    scores: dict[str, bool]
    base_scores: dict[str, bool] | None = None

    def scores_of(self, base: bool) -> dict[str, bool]:
        return (self.base_scores or {}) if base else self.scores
