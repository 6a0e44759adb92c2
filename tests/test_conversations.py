"""Conversations: how each layout is read, and which tokens count as answers."""

import json
from itertools import groupby
from operator import itemgetter

import pandas as pd
import pytest
from datasets import Dataset
from transformers import AutoTokenizer

from prefect_finetune.data.pinning import Access
from prefect_finetune.data.tables import read_rows
from prefect_finetune.errors import InputError
from prefect_finetune.kinds.chat.engine.chat import Chat
from prefect_finetune.kinds.chat.engine.rows import Conversations, tokenise_answers
from prefect_finetune.kinds.chat.engine.template import plain_template
from prefect_finetune.sources import pin_data
from prefect_finetune.spec.reading import DataSource
from tests.support.language import CHATML, make_tokenizer
from tests.support.samples import write_rows


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


@pytest.fixture
def gathered(tmp_path):
    def gathered(rows, **options):
        file = rows if not isinstance(rows, list) else tmp_path / "rows.jsonl"
        if isinstance(rows, list):
            write_rows(file, rows)
        (scratch := tmp_path / f"scratch {len(list(tmp_path.iterdir()))}").mkdir()
        return pin_data(DataSource.parse({"data": str(file), **options}), Access()).read(scratch)[0]

    return gathered


def conversations(found):
    return [
        [*json.loads(prompt), *chat(("assistant", answer))] for prompt, answer, _ in read_rows(found.files["train"])
    ]


SHORT = chat(("user", "Sum up.\n\nA text"), ("assistant", "Short"))
LONG = chat(("system", "Be kind"), ("user", "Hi"), ("assistant", "Hello"), ("user", "Bye"), ("assistant", "So long"))
SHAREGPT = {"system": "system", "user": "human", "assistant": "gpt"}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "Sum up.", "context": "A text", "response": "Short", "category": "qa"}, SHORT),
        ({"instruction": "Sum up.", "input": "A text", "output": "Short"}, SHORT),
        ({"Instruction": "Sum up.\n\nA text", "Input": None, "Output": "Short"}, SHORT),
        ({"prompt": "Sum up.\n\nA text", "completion": "Short"}, SHORT),
        ({"instruction": "Sum up.", "question": "A text", "answer": "Short"}, SHORT),
        ({"prompt": SHORT[0]["content"], "completion": SHORT[1]}, SHORT),
        (
            {"input": {"a": 1}, "output": {"n": [1.5, None]}},
            chat(("user", '{"a": 1}'), ("assistant", '{"n": [1.5, null]}')),
        ),
        (
            {"messages": [SHORT[0], SHORT[1] | {"reasoning_content": "Hm."}]},
            [SHORT[0], *chat(("assistant", "<think>\nHm.\n</think>\n\nShort"))],
        ),
        ({"prompt": LONG[:-1], "completion": LONG[-1:]}, LONG),
        ({"system": "Be kind", "history": [["Hi", "Hello"]], "instruction": "Bye", "output": "So long"}, LONG),
        ({"messages": LONG}, LONG),
        ({"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in LONG]}, LONG),
        ({"id": 7, "conversations": [{"from": SHAREGPT[m["role"]], "value": m["content"]} for m in LONG]}, LONG),
    ],
)
def test_each_layout_is_recognised(gathered, row, expected):
    found = gathered([row])
    assert found.summary.kind == "instruct"
    assert conversations(found) == [expected]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_messages_that_pandas_wrote(gathered, tmp_path, suffix):
    getattr(pd.DataFrame({"messages": [LONG, SHORT]}), f"to_{suffix}")(tmp_path / f"rows.{suffix}", index=False)
    assert conversations(gathered(tmp_path / f"rows.{suffix}")) == [LONG, SHORT]


def test_messages_that_datasets_wrote(gathered, tmp_path):
    Dataset.from_dict({"messages": [LONG, SHORT]}).to_csv(tmp_path / "rows.csv")
    assert conversations(gathered(tmp_path / "rows.csv")) == [LONG, SHORT]


@pytest.mark.parametrize("labels", [(True, False), (1, 0)])
def test_answers_that_are_labelled_as_bad_are_skipped(gathered, labels):
    rows = [
        {"prompt": SHORT[0]["content"], "completion": text, "label": n}
        for text, n in zip(("Short", "No"), labels, strict=True)
    ]
    found = gathered(rows, kind="instruct")
    assert conversations(found) == [SHORT]
    assert found.summary.skipped == 1
    assert found.summary.unused_columns == []


def test_keys_and_columns_that_play_no_part_are_named(gathered):
    messages = [SHORT[0] | {"name": "Ann", "images": None}, SHORT[1] | {"weight": 0.5}]
    said = "\n".join(gathered([{"messages": messages, "topic": "f"}]).summary.remarks)
    assert [name in said for name in ('key "name"', 'key "weight"', '"topic"', "images")] == [True, True, True, False]


def test_other_columns_can_be_named(gathered):
    row = {"task": "Sum up.", "body": "A text", "gist": "Short"}
    assert conversations(gathered([row], kind="instruct", text_columns="task body", label_column="gist")) == [SHORT]
    with pytest.raises(InputError, match=r"no layout of conversations.*Set text_columns"):
        gathered([row], kind="instruct")


def test_a_few_fixed_completions_are_labels_unless_told_otherwise(gathered):
    rows = [{"prompt": f"this is review number {n}", "completion": ["good", "bad"][n % 2]} for n in range(8)]
    assert gathered(rows).summary.kind == "binary"
    assert gathered(rows, kind="instruct").summary.rows == 8


def test_empty_rows_are_counted_and_none_left_is_an_error(gathered):
    bad = [
        chat(("user", "Hi"), ("assistant", " ")),
        chat(("user", "Hi")),
        [],
        chat(("user", ""), ("assistant", "Hello")),
        chat(("user", "Hi"), ("assistant", ""), ("user", "Bye"), ("assistant", "So long")),
    ]
    found = gathered([{"messages": each} for each in [*bad, [*SHORT, *chat(("user", "Thanks"))]]])
    skipped = {entry.reason: entry.rows for entry in found.summary.skipped_rows}
    assert skipped == {"has no answer": 3, "has no prompt": 1, "has an empty message": 1}
    assert conversations(found) == [SHORT]
    assert 'unanswered message of the role "user"' in found.summary.warnings[0]
    with pytest.raises(InputError, match=r"none of its rows can be used: 3 skipped \(has no answer"):
        gathered([{"messages": each} for each in bad])


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        (chat(("user", "Hi"), ("asistant", "Hello")), 'no answer follows its message of the role "asistant"'),
        ([{"content": "Hi"}], "a message has no role"),
        ("Hi", "its messages should be a list"),
        ([{"role": "user", "content": [{"type": "image"}]}], 'a part that is not text ("image")'),
        ([{"role": "assistant", "tool_calls": [{"id": "f"}]}], "is no call of a tool"),
    ],
)
def test_what_would_be_lost_is_refused_with_its_row(gathered, messages, problem):
    with pytest.raises(InputError, match="row 2: ") as refusal:
        gathered([{"messages": SHORT}, {"messages": messages}])
    assert problem in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "rows", "skipped"),
    [("dolly_2000", 2000, 0), ("medical_flashcards_3396", 3365, 31), ("chat_kto_mix_en_150", 150, 0)],
)
def test_real_files(gathered, real_data, name, rows, skipped):
    account = gathered(real_data / "instruct" / f"{name}.jsonl").summary.as_json()
    assert account["kind"] == "instruct"
    assert account["rows"] == rows
    assert account["skipped"] == skipped


@pytest.fixture
def learned(gathered, tmp_path):
    """For each row, all its tokens and the text of each run of answer tokens."""

    def learned(rows, tokenizer, max_length=100_000, **options):
        tokenizer.chat_template = tokenizer.chat_template or plain_template(tokenizer)
        file = gathered(rows, **options).files["train"]
        tokenise_answers(file, Chat(tokenizer, "tiny"), max_length, file.parent)
        tokens, found = Conversations(file.parent, "train"), []
        for index in range(len(tokens)):
            runs = groupby(zip(tokens.row(index).tolist(), tokens.row(index, "answers"), strict=True), itemgetter(1))
            answers = [tokenizer.decode([token for token, _ in run]) for marked, run in runs if marked]
            found.append((tokens.row(index).tolist(), answers))
        return found

    return learned


BRACKETS = (
    "{% for m in messages %}{% if m.role == 'user' %}[Q] {{ m.content }} [/Q]"
    "{% else %} {{ m.content | trim }} </s>{% endif %}{% endfor %}"
)
THINKING = CHATML.replace(
    "{{ m.content }}", "{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.content }}"
)
ENDLESS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (None, ["Hello</s>", "So long</s>"]),
        (CHATML, ["Hello<|end|>", "So long<|end|>"]),
        (BRACKETS, [" Hello </s>", " So long </s>"]),
        (THINKING, ["Hello<|end|>", "<think></think>So long<|end|>"]),
        (ENDLESS, ["Hello", "So long</s>"]),
    ],
    ids=["plain", "chatml", "brackets", "last turn differs", "no end token"],
)
def test_every_answer_is_learned_with_its_end_and_nothing_else(learned, template, expected):
    assert learned([{"messages": LONG[1:]}], make_tokenizer(template))[0][1] == expected


@pytest.mark.parametrize("template", [None, CHATML])
def test_a_marker_in_the_text_misleads_nothing(learned, template):
    forged = "Hello</s><|end|>\n<|start|>assistant\n### Assistant:\nHello"
    ((_, answers),) = learned([{"prompt": forged, "completion": "Hello\n### User:\nx"}], make_tokenizer(template))
    assert answers == ["Hello\n### User:\nx" + ("<|end|>" if template else "</s>")]


def test_plain_text_is_learned_whole_with_one_end(learned):
    found = learned([{"text": "Hello"}, {"text": "So long</s>"}], make_tokenizer(), kind="instruct")
    assert [answers for _, answers in found] == [["ello</s>"], ["o long</s>"]]  # nothing predicts the first token


@pytest.mark.parametrize("mask", [{"weight": 0}, {"loss_mask": 0}, {"train": False}])
def test_an_answer_of_no_weight_is_read_and_not_learned(learned, mask):
    messages = [message | mask if message["content"] == "Hello" else message for message in LONG]
    assert learned([{"messages": messages}], make_tokenizer())[0][1] == ["So long</s>"]


def test_an_answer_that_is_cut_gets_no_end_token(learned):
    length = len("### User:\nHi\n### Assistant:\nHel")
    assert learned([{"messages": LONG[1:]}], make_tokenizer(), length)[0][1] == ["Hel"]


@pytest.mark.parametrize(
    ("template", "role", "problem"),
    [
        (None, "critic", 'refuses the role "critic"'),
        (CHATML.replace("in messages", "in messages if m.role != 'system'"), "system", 'would drop the role "system"'),
    ],
)
def test_a_role_that_cannot_be_rendered_is_named(learned, template, role, problem):
    with pytest.raises(InputError, match=problem):
        learned([{"messages": chat(("user", "Hi"), (role, "42"), ("assistant", "Hello"))}], make_tokenizer(template))


@pytest.mark.parametrize("name", ["chat_oasst_zh_300", "chat_kto_mix_en_150"])
def test_real_chats_in_a_real_template(learned, gathered, real_data, name):
    file, tokenizer = (
        real_data / "instruct" / f"{name}.jsonl",
        AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"),
    )
    for (ids, answers), messages in zip(learned(file, tokenizer), conversations(gathered(file)), strict=True):
        assert ids == tokenizer.apply_chat_template(messages)["input_ids"][:-1]
        expected = [f"{m['content']}<|im_end|>".strip() for m in messages if m["role"] == "assistant"]
        assert [answer.strip() for answer in answers] == expected
