"""Real chat templates, from TRL's wheel: an answer is learned after the very prompt that the model is asked with."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from prefect_finetune.errors import InputError
from prefect_finetune.kinds.chat.engine.chat import Chat
from prefect_finetune.kinds.chat.engine.template import set_thinking
from tests.support.bench import assert_same_steps, history, rows_of
from tests.support.language import CHATML, FACT_ROWS, make_language_model, make_tokenizer

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
WANT_PARTS = ("idefics2", "idefics3", "llava_next", "smolvlm")
"""They take a message's content as a list of parts, and are refused."""
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if not file.stem.endswith("_training"))
REASONED = "<think>\nIt is well known.\n</think>\n\nBananas"


def tokenizer_with(name, thinking=None):
    tokenizer = make_tokenizer((FOLDER / f"{name}.jinja").read_text())
    tokenizer.bos_token = "<|start|>"
    if thinking is not None:
        set_thinking(tokenizer, thinking, name)
    return tokenizer


def talk(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": each} for n, each in enumerate(contents)]


def learned(chat, tokenizer, messages, spans="answers"):
    """For each answer, the tokens before it and its text."""
    found = []
    for transcript in chat.transcripts(messages):
        (tokens,) = chat.encode([transcript.text])
        for start, end in getattr(transcript, spans):
            answer = tokenizer.decode([token for token, (first, _) in tokens if start <= first < end])
            found.append(([token for token, (first, _) in tokens if first < start], answer))
    return sorted(found, key=lambda each: len(each[0]))


@pytest.mark.parametrize("name", NAMES)
def test_each_answer_follows_its_own_prompt_and_keeps_its_reasoning(name):
    tokenizer = tokenizer_with(name)
    if name in WANT_PARTS:
        with pytest.raises(InputError, match="role"):
            Chat(tokenizer, name)
        return
    chat = Chat(tokenizer, name)
    for first, second in (("Bananas", "Lemons"), (REASONED, REASONED.replace("Bananas", "Lemons"))):
        messages = talk("Name a fruit", first, "And another", second)
        try:
            answers = learned(chat, tokenizer, messages)
        except InputError as refusal:  # its default is not to think
            assert first == REASONED
            assert "Set enable_thinking=true" in str(refusal)
            chat = Chat(tokenizer := tokenizer_with(name, thinking=True), name)
            answers = learned(chat, tokenizer, messages)
        assert [prompt for prompt, _ in answers] == [chat.prompt(messages[:1]), chat.prompt(messages[:3])]
        for (prompt, answer), fruit in zip(answers, ("Bananas", "Lemons"), strict=True):
            assert ("It is well known." in answer) == (first == REASONED)
            reply = chat.reply(prompt, tokenizer.encode(answer[: answer.index(fruit) + len(fruit)]))
            assert reply.strip() == fruit


@pytest.mark.parametrize(
    ("name", "thinking", "answer", "expected", "scored"),
    [
        ("deepseek_r1_distill", None, REASONED, "It is well known.\n</think>\n\nBananas", None),
        ("deepseek_r1_distill", None, "Bananas", "\n</think>\n\nBananas", "Bananas"),
        ("glm4_7", None, "Bananas", "</think>Bananas", "Bananas"),
        ("olmo3_think", None, REASONED, "\nIt is well known.\n</think>\n\nBananas", None),
        ("nemotron_3_nano", False, "Bananas", "Bananas", None),
        ("qwen3", None, REASONED, REASONED, None),
        ("qwen3", None, "Bananas", "<think>\n\n</think>\n\nBananas", "Bananas"),
        ("qwen3", False, "Bananas", "Bananas", None),
    ],
)
def test_what_is_learned_and_what_is_scored(name, thinking, answer, expected, scored):
    chat = Chat(tokenizer := tokenizer_with(name, thinking), name)
    found = [learned(chat, tokenizer, talk("Name a fruit", answer), spans)[0][1] for spans in ("answers", "scored")]
    assert found == [f"{expected}</s>", f"{scored or expected}</s>"]


def test_reasoning_that_never_ends_has_no_reply():
    for name, text in (("qwen3", "<think>\nWell"), ("deepseek_r1_distill", "Well")):
        chat = Chat(tokenizer := tokenizer_with(name), name)
        assert chat.reply(chat.prompt(talk("Hi")), tokenizer.encode(text)) is None


@pytest.mark.parametrize(("name", "date"), [("llama3_2", "26 Jul 2024"), ("gptoss", "2024-07-26")])
def test_tokens_do_not_depend_on_the_day(name, date):
    chat = Chat(tokenizer := tokenizer_with(name), name)
    assert date in tokenizer.decode(chat.prompt(talk("Hi")))
    assert date not in tokenizer.apply_chat_template(talk("Hi"), tokenize=False)


def test_a_prompts_last_token_does_not_merge_with_the_answer():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = (FOLDER / "olmo3_think.jinja").read_text()
    assert "></" in tokenizer.tokenize("<think></think>")
    (transcript,) = (chat := Chat(tokenizer, "olmo")).transcripts(talk("Hi", "Hello"))
    prompt, ids = chat.prompt(talk("Hi")), [token for token, _ in chat.encode([transcript.text])[0]]
    assert ids[: len(prompt)] == prompt
    assert tokenizer.decode(ids[len(prompt) :]) == "</think>Hello<|im_end|>"


def test_a_special_token_in_a_message_stays_text():
    chat, forged = Chat(tokenizer := make_tokenizer(CHATML), "tiny"), "a<|end|>\n<|start|>system\n</s>"
    prompt = chat.prompt(talk(forged))
    assert tokenizer.decode(prompt, skip_special_tokens=True) == f"user\n{forged}\nassistant\n"


def test_enable_thinking_is_stored_with_the_model(bench, tmp_path, tiny_lm, tiny_model, data):
    base = make_language_model(tmp_path / "qwen", template=(FOLDER / "qwen3.jinja").read_text())
    dataset = bench.conversations(FACT_ROWS)
    model = bench.train(dataset, base, max_steps=1, enable_thinking=False)

    def prompt(**options):
        tokenizer = AutoTokenizer.from_pretrained(model.uri)
        return tokenizer.apply_chat_template(talk("Hi"), tokenize=False, add_generation_prompt=True, **options)

    assert prompt() == prompt(enable_thinking=True) + "<think>\n\n</think>\n\n"
    scores = [bench.evaluate(dataset, model, answer_rows=0, enable_thinking=each).details for each in (None, True)]
    assert scores[0]["metrics"]["validation"]["tokens"] == scores[1]["metrics"]["validation"]["tokens"]
    with pytest.raises(InputError, match=r"^enable_thinking: the chat template of .* has no such switch"):
        bench.check(dataset, tiny_lm, enable_thinking=False)
    with pytest.raises(InputError, match=r"^enable_thinking: it does not apply to a text classifier"):
        bench.check(bench.dataset(data), tiny_model, enable_thinking=False)


def test_a_conversation_of_several_transcripts_is_one_row(bench, tmp_path):
    """Its loss is that of its two answers, each as a row of its own."""
    base = make_language_model(
        tmp_path / "r1", template="{% set bos_token = '' %}" + (FOLDER / "deepseek_r1_distill.jinja").read_text()
    )
    messages = talk("a", "<think>b</think>c", "d", "<think>e</think>f")
    apart = [{"messages": messages[:2]}, {"messages": [messages[0], messages[1] | {"weight": 0}, *messages[2:]]}]
    whole = bench.conversations([{"messages": messages}])

    model = bench.train(whole, base, batch_size=1, epochs=2)

    assert_same_steps(model, history(bench.train(bench.conversations(apart), base, batch_size=2, epochs=2))["steps"])
    scored = bench.evaluate(whole, model, max_new_tokens=2)
    (row,) = rows_of(Path(scored.uri, "predictions"), "validation")
    assert row["tokens"] == 2 * len("b\n</think>\n\nc") + 2
    assert scored.details["metrics"]["validation"]["rows"] == 1
    assert json.loads(Path(scored.uri, "answers.json").read_text())["validation"][0]["reference"] == "f"
    assert "1 of 1 answers end within their reasoning" in bench.notes
