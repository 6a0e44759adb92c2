"""One row as a conversation, from any of the usual layouts: Dolly, Alpaca, prompt and completion, chat, ShareGPT."""

import re
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from prefect_finetune.data.columns import named_columns
from prefect_finetune.data.examples import as_list
from prefect_finetune.data.names import SURE_LABEL, plain
from prefect_finetune.data.reader.documents import DOCUMENTS
from prefect_finetune.data.reader.records import with_records
from prefect_finetune.data.reader.table import OR_TRANSFORM, Table, as_cell, file_error
from prefect_finetune.data.summary import Tally, data_rows
from prefect_finetune.formatting import listed, quoted
from prefect_finetune.kinds.chat.calls import Message
from prefect_finetune.kinds.chat.tools import BadRow, link_results, read_calls, read_tools
from prefect_finetune.spec.reading import Reading

ANSWER = "assistant"
USUAL_ROLES = ("system", "developer", "user", ANSWER, "tool")

# Plain names, in order of preference.
_CHATS = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "prompt", "question", "query", "input", "inputmessages")
_CONTEXTS = ("context", "input")
_ANSWERS = ("response", "output", "completion", "answer", "groundtruth")
_SYSTEMS = ("system", "systemprompt")
_TOOLS = ("tools", "functions", "inputtools")
_CALLERS = ("function_call", "tool_call")
"""ShareGPT's roles of a message whose text is a call."""
_ROLES = {"human": "user"} | dict.fromkeys(["gpt", "chatgpt", "bot", "model", *_CALLERS], ANSWER)
_ROLES |= dict.fromkeys(["observation", "function", "function_response", "tool_response"], "tool")
_CALL_KEYS = ("tool_calls", "function_call")
_CONTENT_KEYS = ("content", "value", "text")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MASK_KEYS = ("weight", "loss_mask", "loss", "train")
_YES = ("1", "1.0", "true")
_NO = ("0", "0.0", "false")
_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
"""Of Anthropic's transcripts."""


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _content(value: Any) -> str:
    if not isinstance(value, list):
        return as_cell(value)
    for part in value:
        if not isinstance(part, dict) or part.get("type") != "text":
            found = part.get("type") if isinstance(part, dict) else part
            raise BadRow(f"a message has a part that is not text ({quoted(str(found))}). Remove it.")
    return "".join(as_cell(part.get("text")) for part in value)


def _message(value: Any, unused: set[str]) -> Message:
    """Read one message, and add the keys that play no part to `unused`."""
    role = as_cell(value.get("role") or value.get("from")).strip().lower() if _is_message(value) else ""
    if not role:
        raise BadRow('a message has no role. Write it as {"role": "user", "content": "..."}.')
    rest = {str(key): each for key, each in value.items() if key not in ("role", "from") and each is not None}
    message: Message = {"role": _ROLES.get(role, role)}
    content = next((rest.pop(key) for key in _CONTENT_KEYS if key in rest), "")
    if role in _CALLERS:
        thought, end, rest["tool_calls"] = as_cell(content).rpartition("</think>")
        content = thought + end
    if message["role"] == "tool":
        is_data = isinstance(content, list) and not all(isinstance(each, dict) and "text" in each for each in content)
        content = as_cell(content) if is_data else content
        message["tool_call_id"] = as_cell(rest.pop("tool_call_id", ""))
        rest.pop("name", None)
    message["content"] = _content(content)
    if calls := [call for key in _CALL_KEYS for call in read_calls(rest.pop(key, None))]:
        if message["role"] != ANSWER:
            raise BadRow(f'a message of the role "{role}" calls a tool. Only "{ANSWER}" can.')
        message["tool_calls"] = calls
    key = next((key for key in _REASONING_KEYS if rest.get(key)), "")
    if message["role"] == ANSWER and key:
        message["content"] = f"<think>\n{_content(rest.pop(key))}\n</think>\n\n{message['content']}"
    for key in _MASK_KEYS:
        mark = as_cell(rest.get(key)).lower()
        if mark in _YES + _NO:
            del rest[key]
        if mark in _NO:
            message["weight"] = 0
    unused.update(key for key, each in rest.items() if each not in ("", []))
    return message


def is_transcript(cell: str) -> bool:
    return cell.startswith(("\n\nHuman:", "\n\nAssistant:")) or (
        cell.lstrip().startswith("Human:") and "\n\nAssistant:" in cell
    )


def _turns(cell: str, role: str) -> list[Message]:
    _, *parts = _TURN.split(cell)
    turns = zip(parts[::2], parts[1::2], strict=True)
    messages = [{"role": "user" if speaker == "Human" else ANSWER, "content": text} for speaker, text in turns]
    awaits_an_answer = role != ANSWER and messages[-1]["role"] == ANSWER and not messages[-1]["content"].strip()
    return messages[:-1] if awaits_an_answer else messages


def messages_in(cell: str, role: str, unused: set[str]) -> list[Message]:
    """Read a cell that holds a list of messages, a single one, a transcript, or else the text of one."""
    if is_transcript(cell):
        return _turns(cell, role)
    values = as_list(f"[{cell}]" if cell.lstrip().startswith("{") else cell) or [None]
    if all(
        _is_message(value) and (len(values) > 1 or value.keys() & {*_CONTENT_KEYS, *_CALL_KEYS}) for value in values
    ):
        return [_message(value, unused) for value in values]
    return [{"role": role, "content": cell}]


def _history(cell: str) -> list[Message]:
    pairs = as_list(cell) if cell.strip() else []
    if pairs is None or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise BadRow('its history should be a list of pairs, such as [["question", "answer"]].')
    return [
        {"role": r, "content": as_cell(text)} for pair in pairs for r, text in zip(("user", ANSWER), pair, strict=True)
    ]


@dataclass(frozen=True)
class Layout:
    """Columns, by index. A chat has all its messages in `prompt`'s one column."""

    prompt: list[int]
    answer: int | None
    is_chat: bool = False
    system: int | None = None
    history: int | None = None
    tools: int | None = None
    rating: int | None = None
    """Whether the answer is a good one, as in KTO's data."""

    @property
    def is_plain_text(self) -> bool:
        return self.answer is None and not self.is_chat

    @property
    def columns(self) -> list[int]:
        return [
            *self.prompt,
            *(i for i in (self.answer, self.system, self.history, self.tools, self.rating) if i is not None),
        ]

    def is_rated_bad(self, cells: list[str]) -> bool:
        return self.rating is not None and cells[self.rating].strip().lower() in _NO

    def answer_in(self, cells: list[str], column: int) -> str:
        """After a transcript, an answer starts with the space that follows its speaker's name."""
        return cells[column].removeprefix(" ") if is_transcript(cells[self.prompt[0]]) else cells[column]

    def read(self, cells: list[str], unused: set[str]) -> list[Message]:
        texts = [cells[index] for index in self.prompt if cells[index].strip()]
        if self.is_chat:
            values = as_list(texts[0]) if texts else []
            if values is None:
                raise BadRow('its messages should be a list, such as [{"role": "user", "content": "..."}].')
            messages = [_message(value, unused) for value in values]
        else:
            messages = messages_in("\n\n".join(texts), "user", unused)
        if self.history is not None:
            messages = _history(cells[self.history]) + messages
        if self.system is not None and not any(message["role"] == "system" for message in messages[:1]):
            messages.insert(0, {"role": "system", "content": cells[self.system]})
        if self.answer is not None:
            messages += messages_in(self.answer_in(cells, self.answer), ANSWER, unused)
        messages = [message for message in messages if message["role"] != "system" or message["content"].strip()]
        link_results(messages)
        tools = [] if self.tools is None else read_tools(cells[self.tools])
        if messages and (tools or any("tool_calls" in message for message in messages)):
            messages[0]["tools"] = tools
        return messages


def with_whole_objects(table: Table, options: Reading) -> Table:
    """Keep a prompt or an answer that is a JSON object in one cell, as its text."""
    answers = [options.label_column] if options.label_column else _ANSWERS
    named = set(map(plain, [*(options.text_columns or [*_QUESTIONS, *_CONTEXTS]), *answers]))
    objects = {name.partition(".")[0] for name in table.columns if "." in name}
    whole = {key for key in objects if plain(key) in named}
    if not (whole and table.objects):
        return table
    return with_records(table, table.objects, whole)


def _rating(table: Table, layout: Layout) -> int | None:
    """0 and 1 could be classes, so they count only beside the columns of KTO's own layouts."""
    names = list(map(plain, table.columns))
    is_kto = layout.is_chat or (layout.answer is not None and names[layout.answer] == "completion")
    for index in (i for i, name in enumerate(names) if name in ("label", "ktotag") and i not in layout.columns):
        cells = {cells[index].strip().lower() for _, cells in islice(data_rows(table, Tally()), 1000)}
        if cells <= {"", *(_YES + _NO if is_kto else ("true", "false"))}:
            return index
    return None


def find_layout(table: Table, options: Reading, needs_answer: bool = True) -> Layout | None:
    names = [plain(name) if table.has_header else "" for name in table.columns]
    prompt = named_columns(table, "text_columns", options.text_columns or [])
    answers = named_columns(table, "label_column", [options.label_column] if options.label_column else [])
    if set(prompt) & set(answers):
        raise file_error(
            table.name, "one column is both the prompt and the answer. Check text_columns and label_column."
        )

    def first(choices: tuple[str, ...]) -> list[int]:
        found = (names.index(name) for name in choices if name in names)
        return [index for index in found if index not in prompt + answers][:1]

    system, history, tools = (next(iter(first(each)), None) for each in (_SYSTEMS, ("history",), _TOOLS))
    chat = prompt or first(_CHATS)
    if not answers and len(chat) == 1 and names[chat[0]] in _CHATS:
        return Layout(chat, None, is_chat=True, system=system, tools=tools)
    if not prompt and first(_QUESTIONS):
        prompt = first(_QUESTIONS)
        asks = ("question", "query") if names[prompt[0]] == "instruction" else ()
        prompt += [index for name in (*_CONTEXTS, *asks) for index in first((name,))]
    text = [0] if len(names) == 1 else [index for index, name in enumerate(names) if name == "text"][:1]
    if not needs_answer:
        prompt = prompt or [index for index in text if names[index] not in _ANSWERS]
        return Layout(prompt, next(iter(answers), None), False, system, history, tools) if prompt else None
    answers = answers or first(_ANSWERS)
    if prompt and answers:
        return Layout(prompt, answers[0], False, system, history, tools)
    is_meant = options.kind == "instruct" or table.facts["format"] == DOCUMENTS
    is_text = text and prompt in ([], text) and names[text[0]] not in _QUESTIONS and is_meant
    return Layout(text, None) if is_text and not (answers or first(tuple(SURE_LABEL))) else None


def names_an_answer(table: Table, column: int) -> bool:
    return plain(table.columns[column]) in _ANSWERS


def require_layout(table: Table, options: Reading, needs_answer: bool = True) -> Layout:
    if layout := find_layout(table, options, needs_answer):
        return replace(layout, rating=_rating(table, layout)) if needs_answer else layout
    raise file_error(
        table.name,
        f"its columns ({listed(table.columns, 30)}) are in no layout of conversations, such as instruction and "
        "response, prompt and completion, or messages. Set text_columns to the prompt's columns"
        + (" and label_column to the answer's." if needs_answer else ".")
        + f" {OR_TRANSFORM}",
    )
