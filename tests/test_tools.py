"""Calls of tools in conversations: their layouts, real templates, loss and scores."""

import json
import re

import pandas as pd
import pytest
import transformers as hf

from prefect_finetune.errors import InputError
from prefect_finetune.kinds import kind_of
from prefect_finetune.kinds.chat.calls import call_scores, calls_in, conversation
from prefect_finetune.kinds.chat.engine.chat import Chat
from prefect_finetune.lineage.details import intervals_of
from tests.support.bench import assert_same_gradients
from tests.support.language import CHATML, make_language_model
from tests.support.reading import read
from tests.test_templates import NAMES, WANT_PARTS, learned, tokenizer_with

WITHOUT_TOOLS = (
    r"cohere|deepseek(v3|_r1)|olmo3_think|phi|smol"
    r"|(gemma3?|lfm2(_v3)?|llama3(_1_v2)?|mistral(_v.)?|qwen2(_5_vl|_base)?)$"
)
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
FUNCTION = {"name": "weather", "description": "Forecasts", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "weather", "arguments": {"city": "Bad Tölz (12)", "days": 2}}
AS_TEXT = CALL | {"arguments": json.dumps(CALL["arguments"])}
STORED = [
    {"role": "user", "content": "Rain?", "tools": TOOLS},
    {"role": "assistant", "content": "", "tool_calls": [{"id": "call00001", "type": "function", "function": CALL}]},
    {"role": "tool", "content": '{"rain": 0.5}', "tool_call_id": "call00001", "name": "weather"},
    {"role": "assistant", "content": "Perhaps."},
]


def openai(call=AS_TEXT, tools=TOOLS):
    calling = {"role": "assistant", "content": None, "tool_calls": [{"id": "x", "type": "function", "function": call}]}
    result = {"role": "tool", "tool_call_id": "x", "content": '{"rain": 0.5}'}
    return {"messages": [{"role": "user", "content": "Rain?"}, calling, result, STORED[3]], "tools": tools}


LAYOUTS = {
    "OpenAI": openai(),
    "transformers": openai(CALL),
    "OpenAI, older": {
        "functions": [FUNCTION],
        "messages": [
            {"role": "user", "content": "Rain?"},
            {"role": "assistant", "function_call": AS_TEXT},
            {"role": "function", "name": "weather", "content": '{"rain": 0.5}'},
            STORED[3],
        ],
    },
    "ShareGPT": {
        "conversations": [
            {"from": "human", "value": "Rain?"},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": '{"rain": 0.5}'},
            {"from": "gpt", "value": "Perhaps."},
        ],
        "tools": json.dumps([FUNCTION]),
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", ["json", "parquet"])
def test_every_layout_gives_the_same_conversation(tmp_path, layout, form):
    other = openai({"name": "f", "arguments": {"x": 1}}, [{"function": {"name": "f", "parameters": {"title": "F"}}}])
    frame, file = (
        pd.DataFrame([LAYOUTS[layout], other if layout == "transformers" else LAYOUTS[layout]]),
        tmp_path / "a",
    )
    file.write_text(frame.to_json(orient="records")) if form == "json" else frame.to_parquet(file)
    found = read(file)
    assert conversation(*found.rows[0]) == STORED
    assert found.remarks == ""


def test_a_wrong_call_gets_its_line(reads):
    with pytest.raises(InputError, match='row 2: the arguments of "weather" are no JSON object'):
        reads(json.dumps([openai(), openai(CALL | {"arguments": '{"city": '})]), "a.json")
    with pytest.raises(InputError, match=r"row 2: .* is no list of tools\. Write it as JSON"):
        reads(json.dumps([openai(), openai(tools="weather")]), "a.json")
    remarks = reads(json.dumps([openai(), openai(CALL | {"arguments": {"days": 1}})]), "a.json").remarks
    assert "1 row had a call that does not fit the row's tools" in remarks


@pytest.mark.parametrize(("name", "rows"), [("glaive_sharegpt_300.json", 300), ("functionchat_ko_303.jsonl", 303)])
def test_the_real_files(real_data, name, rows):
    summary = read(real_data / "tools" / name).summary
    assert summary["kind"] == "instruct"
    assert summary["rows"] == rows


@pytest.mark.parametrize("name", [name for name in NAMES if name not in WANT_PARTS])
def test_a_real_template_teaches_a_call_that_can_be_read_back_or_is_refused(name):
    chat = Chat(tokenizer := tokenizer_with(name), name)
    if re.match(WITHOUT_TOOLS, name):
        with pytest.raises(InputError, match=r"(would drop|refuses) (the tools|the role|the calls|a call)"):
            chat.transcripts(STORED)
        return
    (before_call, call), (before_answer, answer) = learned(chat, tokenizer, STORED)
    assert [before_call, before_answer] == [chat.prompt(STORED[:1]), chat.prompt(STORED[:3])]
    assert "Forecasts" in tokenizer.decode(before_call) and "0.5" in tokenizer.decode(before_answer)
    assert "Forecasts" not in call + answer and "0.5" not in call + answer and "Perhaps." in answer
    assert chat.can_read_calls, call
    assert chat.calls(before_call, tokenizer.encode(call), TOOLS) == [CALL]


def test_the_scores_of_calls():
    other = {"name": "weather", "arguments": {"city": "Ulm"}}
    for given, expected in [
        ([other, CALL], [True, True, True]),
        ([CALL, CALL], [True, True, False]),
        ([CALL, other | {"arguments": {"city": 1}}], [True, False, False]),
        ([CALL], [False, True, False]),
        ([CALL, other | {"name": "climate"}], [False, False, False]),
        ([], [False, False, False]),
    ]:
        assert list(call_scores([CALL, other], given, TOOLS).values()) == expected


def test_the_loss_and_gradients_are_trls(bench, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    template = (
        "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}<|end|>"
        "{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )
    folder = make_language_model(tmp_path / "base", template=template, max_position_embeddings=512)
    rows = [{"messages": STORED[:count], "tools": json.dumps(TOOLS)} for count in (2, 4)]
    loop, loss = bench.first_step(bench.conversations(rows), folder, max_length=None)

    settings = SFTConfig(
        tmp_path, assistant_only_loss=True, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[]
    )
    theirs, data = hf.AutoModelForCausalLM.from_pretrained(folder), Dataset.from_list(rows, on_mixed_types="use_json")
    trainer = SFTTrainer(
        theirs, settings, train_dataset=data, processing_class=hf.AutoTokenizer.from_pretrained(folder)
    )

    assert_same_gradients(
        loop.model.network,
        loss,
        theirs,
        trainer.compute_loss(theirs, trainer.data_collator(list(trainer.train_dataset))),
    )


def test_a_template_without_tools_is_refused_before_training(bench, tmp_path):
    with pytest.raises(InputError, match="would drop the tools"):
        bench.check(bench.conversations([openai()]), make_language_model(tmp_path / "base", template=CHATML))


def test_a_model_learns_to_call_and_is_scored_beside_its_base(bench, tiny_lm):
    tools = [{"name": "f"}]
    rows = [openai({"name": "f", "arguments": {"x": n}}, tools) for n in (1, 2)]
    model = bench.train(bench.conversations(rows[:1]), tiny_lm, max_steps=70, lr=5e-3, max_length=None)

    scored = bench.evaluate(bench.conversations(rows), model, max_new_tokens=64)
    (predicted,) = bench.predict([rows[0] | {"messages": rows[0]["messages"][:2]}], model, max_new_tokens=64)

    own, base = (
        [scored.details[part]["validation"][name] for name in ("right_tool", "valid_arguments", "exact_arguments")]
        for part in ("metrics", "baseline")
    )
    assert own == [1, 1, 0.5]
    assert base == [0, 0, 0]
    assert intervals_of(bench.store, scored)["validation"]["exact_arguments"] == pytest.approx(
        [0.0945, 0.9055], abs=1e-3
    )
    sections = {each.key: each for each in kind_of("instruct").sections(bench.store, scored)}
    assert "Calls that went wrong" in sections["mistakes"].description
    assert json.loads(predicted["tool_calls"]) == calls_in(rows[0]["messages"][1])
