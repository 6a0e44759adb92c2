"""Sequence to sequence: its layouts, loss, prefix, languages and scores. test_kinds.py has all that kinds share."""

import json
import random

import pytest
import sacrebleu
import transformers as hf

from prefect_finetune.errors import InputError
from prefect_finetune.kinds.seq2seq.metrics import outcomes_of
from prefect_finetune.scores.outcomes import Outputs
from tests.support.bench import assert_same_gradients, rows_of
from tests.support.kinds import make_seq2seq_model, rewrites
from tests.support.reading import read
from tests.support.samples import FILLERS

PAIRS = [(f"The cat number {n} sat, purring.", f"Die Katze Nummer {n} sass.") for n in range(6)]
ROWS = [{"source": source, "target": target} for source, target in PAIRS]


def multilingual(folder, kind):
    pieces = [(each, -1.0) for each in ["<s>", "<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz0123456789"]]
    if kind == "mbart":
        return make_seq2seq_model(folder, kind, hf.MBartTokenizer(vocab=pieces))
    return make_seq2seq_model(
        folder, kind, hf.NllbTokenizer(vocab={each: n for n, (each, _) in enumerate(pieces)}, merges=[])
    )


@pytest.mark.parametrize(
    ("name", "start", "line", "options"),
    [
        ("a.csv", "Source;Target\n", "{};{}", {}),
        ("a.csv", "Export of Monday\n\nsource,Summary,Text\n", 'web,{1},"{0}"', {}),
        ("a.jsonl", "", '{{"translation": {{"en": "{}", "de": "{}"}}}}', {}),
        ("a.tsv", "", "{}\t{}", {"kind": "seq2seq"}),
        ("a.tsv", "id\tde\ten\n", "1\t{1}\t{0}", {"kind": "seq2seq", "text_columns": "en", "label_column": "de"}),
    ],
)
def test_every_layout_gives_the_same_pairs(reads, name, start, line, options):
    found = reads(start + "\n".join(line.format(*pair) for pair in PAIRS), name, **options)
    assert found.summary["kind"] == "seq2seq"
    assert found.rows == PAIRS


def test_what_has_labels_stays_a_classification_and_other_columns_need_names(reads):
    rows = [{"text": source, "summary": target, "label": "ab"[n % 2]} for n, (source, target) in enumerate(PAIRS)]
    assert reads(json.dumps(rows), "a.json").summary["kind"] == "binary"
    with pytest.raises(InputError, match=r"not called source and target.* Set text_columns"):
        reads(json.dumps([{"a": "b", "c": "d", "e": "f"}] * 2), "a.json", kind="seq2seq")
    assert "Skipped 1 row (has no target), from row 7" in reads(json.dumps([*ROWS, {"source": "a"}]), "a.json").remarks


@pytest.mark.parametrize("name", ["e2e_dev_500.csv", "dialogsum_dev.jsonl"])
def test_the_real_files(real_data, name):
    summary = read(real_data / "seq2seq" / name).summary
    assert summary["kind"] == "seq2seq"
    assert summary["rows"] == 500


def test_bleu_and_chrf_are_sacrebleus():
    chance = random.Random(0)
    wanted, given = (
        [" ".join(chance.choices([*FILLERS[:3], "Cat,"], k=chance.randrange(n, 12))) for _ in range(50)] for n in (1, 0)
    )
    written = Outputs(list(range(50)), wanted, wanted, given)
    for name, expected in (("bleu", sacrebleu.corpus_bleu), ("chrf", sacrebleu.corpus_chrf)):
        assert 5 < outcomes_of(written, name).score(name) == pytest.approx(expected(given, [wanted]).score)
    assert outcomes_of(Outputs([0], [""], ["我喜欢小猫"], ["我喜欢小狗"]), "bleu").score("bleu") == pytest.approx(
        66.87, abs=0.01
    )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("t5", {"prefix": "turn: "}),
        ("m2m_100", {"source_lang": "fra_Latn", "target_lang": "deu_Latn"}),
        ("mbart", {"source_lang": "fr_XX", "target_lang": "de_DE"}),
    ],
)
def test_the_loss_and_gradients_are_seq2seq_trainers(bench, tiny_t5, tmp_path, kind, options):
    folder, rows = tiny_t5 if kind == "t5" else multilingual(tmp_path / kind, kind), rewrites(7)
    loop, loss = bench.first_step(bench.of_rows(rows), folder, tokens=120, **options)

    theirs = hf.AutoModelForSeq2SeqLM.from_pretrained(folder)
    languages = {} if kind == "t5" else {"src_lang": options["source_lang"], "tgt_lang": options["target_lang"]}
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, **languages)
    batch = [tokenizer(options.get("prefix", "") + row["source"], text_target=row["target"]) for row in rows]
    trainer = hf.Seq2SeqTrainer(theirs, hf.Seq2SeqTrainingArguments(tmp_path, use_cpu=True, report_to=[]))
    expected = trainer.compute_loss(theirs, hf.DataCollatorForSeq2Seq(tokenizer, theirs)(batch))

    assert_same_gradients(loop.model.network, loss, theirs, expected)


def test_a_model_keeps_its_prefix_and_writes_what_stock_transformers_writes(bench, tiny_t5):
    from prefect_finetune.kinds import kind_of

    rows = [{"source": "A source", "target": "yes"}, {"source": "dog", "target": "barks"}]
    model = bench.train(dataset := bench.of_rows(rows), tiny_t5, max_steps=50, lr=2e-2, dropout=0, prefix="say: ")

    scored = bench.evaluate(dataset, model, max_new_tokens=8)
    predicted = bench.predict([*rows, {"source": ""}], model, max_new_tokens=5)
    exec(kind_of("seq2seq").usage(), names := {"PATH": model.uri})

    assert [row["prediction"] for row in rows_of(f"{scored.uri}/predictions", "validation")] == ["yes", "barks"]
    assert scored.details["metrics"]["validation"]["chrf"] == 100
    assert scored.details["baseline"]["validation"]["rouge_l"] == 0
    found = [(row["prediction"], row["finish_reason"]) for row in predicted]
    assert found == [("yes", "stop"), ("barks", "length"), (None, "no_prompt")]
    decode = names["tokenizer"].batch_decode
    assert decode([names["inputs"].input_ids[0], names["outputs"][0]], skip_special_tokens=True) == [
        "say: A source",
        "yes",
    ]
    drawn = [bench.predict(rows, model, temperature=9, samples=2, max_new_tokens=4, tokens=n) for n in (1, 999)]
    assert drawn[0] == drawn[1] and len({row["prediction"] for row in drawn[0]}) == 4


def test_a_model_keeps_its_languages_and_a_wrong_one_is_refused(bench, tiny_t5, tmp_path):
    folder, dataset = multilingual(tmp_path / "nllb", "m2m_100"), bench.of_rows(ROWS)
    languages = {"source_lang": "fra_Latn", "target_lang": "deu_Latn"}
    model = bench.train(dataset, folder, max_steps=1, **languages)

    tokenizer = hf.AutoTokenizer.from_pretrained(model.uri)
    forced = hf.GenerationConfig.from_pretrained(model.uri).forced_bos_token_id
    assert (tokenizer.src_lang, tokenizer.convert_ids_to_tokens(forced)) == tuple(languages.values())
    assert "cannot write some characters of 12 targets" in bench.check(dataset, model).concerns["vocabulary"]
    for base, options, message in [
        (folder, {}, "source_lang: .* needs it"),
        (folder, languages | {"target_lang": "deu_latn"}, 'target_lang: .* Did you mean "deu_Latn"'),
        (tiny_t5, languages, "has no language codes"),
        (tiny_t5, {"precision": "fp16"}, "overflow in fp16"),
    ]:
        with pytest.raises(InputError, match=message):
            bench.check(dataset, base, **options)


def test_line_breaks_that_the_tokenizer_drops_are_announced(bench, tiny_t5, tmp_path):
    dataset = bench.of_rows([{"source": "a", "target": "a b"}, {"source": "b", "target": "a\nb"}])
    pieces = [(each, 0.0) for each in ("<pad>", "</s>", "<unk>", "\u2581", "a", "b")]
    dropping = make_seq2seq_model(tmp_path / "t5", tokenizer=hf.T5Tokenizer(vocab=pieces, extra_ids=0))
    assert "of 2 targets" in bench.check(dataset, dropping).concerns["line breaks"]
    assert "line breaks" not in bench.check(dataset, tiny_t5).concerns
