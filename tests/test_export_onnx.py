"""ONNX exports: they give the stored model's outputs without torch, and are refused where they do not."""

import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from transformers import AutoTokenizer, MBartConfig, MBartForSequenceClassification

from prefect_finetune import api as finetune
from prefect_finetune.engine.selftest.families import Family
from prefect_finetune.errors import ExportRefused, InputError
from prefect_finetune.flows.export import model as export
from prefect_finetune.report.card import model_card
from prefect_finetune.store import open_store
from tests.support.kinds import SAMPLES, labelled_texts
from tests.support.samples import make_rows
from tests.support.shelf import Shelf

TEXTS = ["red", "green the cat sat " * 200, "the [SEP] red dog", *(row["text"] for row in labelled_texts(40, 5))]


def served(store, model, folder, *batches):
    """Run the card's own code on each batch, in an interpreter that can import only what that code names."""
    (packages := folder / "packages").mkdir()
    for name in ("numpy", "numpy.libs", "onnxruntime", "tokenizers"):
        (packages / name).symlink_to(Path(find_spec("numpy").origin).parents[1] / name)
    code = re.findall("```python\n(.*?)```", model_card(store, model), re.DOTALL)[-1]
    script = (
        f"import sys, importlib.util\nsys.path.append({str(packages)!r})\n"
        "assert not any(map(importlib.util.find_spec, ['torch', 'transformers', 'prefect_finetune']))\n"
        f"for TEXTS in {batches!r}:\n    exec({code!r})\n    print(json.dumps(predictions))"
    )
    done = subprocess.run([sys.executable, "-I", "-S", "-"], input=script, cwd=folder, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return list(map(json.loads, done.stdout.splitlines()))


def trained(bench, base, task="text", **recipe):
    rows = SAMPLES[task].rows
    return bench.train(bench.of_rows(rows(60, 0), rows(40, 1)), base, **{"max_steps": 40, "lr": 5e-3} | recipe)


def predictions(bench, model, texts):
    return [row["prediction"] for row in bench.predict([{"text": text} for text in texts], model)]


def test_a_classifiers_labels_come_back_at_any_length_and_batch_size(here, tiny_model, tmp_path):
    model = trained(here, tiny_model, lora_rank=4, max_length=24)
    result = export(model=model.id, output=str(tmp_path / "onnx"), tag="served")

    wanted = predictions(here, model, TEXTS)
    assert set(wanted) == {"a", "b"}
    assert served(here.store, model, tmp_path, TEXTS, TEXTS[:1], TEXTS[1:2]) == [wanted, wanted[:1], wanted[1:2]]
    assert result["metrics"]["validation"]["accuracy"] == result["export"]["scores"]["original"]["scores"]["accuracy"]
    assert b"site-packages" not in (tmp_path / "onnx/model.onnx").read_bytes()

    again = export(model=f"@{model.id}", format="ONNX", max_loss=0)["export"]
    assert again["id"] == result["export"]["id"]
    assert again["cached"] is True
    assert result["export"]["cached"] is False
    assert finetune.show("served")["export"]["model"] == model.id
    assert [each["id"] for each in finetune.show(model.id)["exports"]] == [again["id"]]
    assert not [each for each in finetune.gc(unused_for="0.001s")["removed"] if each["path"] == model.path]
    with pytest.raises(InputError, match="is in use"):
        export(model=model.id, output=str(tmp_path / "onnx"))


def test_pairs_in_int8_are_smaller_and_keep_their_score(here, tiny_model, tmp_path):
    rows = [list(make_rows("stsb", 50, seed)) for seed in (0, 1)]
    dataset = here.of_rows(*rows, kind="regression", text_columns="sentence1,sentence2", label_column="label")
    model = here.train(dataset, tiny_model, max_steps=40, lr=5e-3)
    scores = export(model=model.id, quantize="int8", max_eval_rows=30, output=str(tmp_path / "onnx"))["export"][
        "scores"
    ]

    pairs = [(row["sentence1"], row["sentence2"]) for row in rows[1]]
    wanted = [row["prediction"] for row in here.predict([{"text": a, "text_pair": b} for a, b in pairs], model)]
    found, alone = served(here.store, model, tmp_path, pairs, pairs[:1])
    assert alone == found[:1]
    assert 1e-4 < np.abs(np.subtract(found, wanted)).max() < 0.1 * np.ptp(wanted)
    assert scores["rows"] == 30
    assert scores["export"]["bytes"] < scores["original"]["bytes"]


def test_vectors_come_back(here, tiny_model, tmp_path):
    model = trained(here, tiny_model, "embeddings", max_steps=5, lora_rank=4, max_length=24)
    assert export(model=model.id, output=str(tmp_path / "onnx"))["export"]["scores"]["rows_changed"] == 0
    found = served(here.store, model, tmp_path, TEXTS)[0]
    np.testing.assert_allclose(found, predictions(here, model, TEXTS), atol=1e-5)
    outputs = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx").get_outputs()
    assert [each.name for each in outputs] == ["last_hidden_state", "sentence_embedding"]


def test_entities_come_back(here, tiny_model, tmp_path):
    model, text = trained(here, tiny_model, "tokens", max_steps=100), "the cat green sat"
    assert export(model=model.id, output=str(tmp_path / "onnx"))["metrics"]["validation"]["f1"] > 0.9
    ((words,),) = served(here.store, model, tmp_path, [text])
    assert [(text[start:end], tag) for (start, end), tag in words if tag != "O"] == [("green", "B-green")]


def test_a_model_that_reads_padding_is_scored_alike_in_both_runtimes(here, tmp_path):
    base = Family("fnet", {"num_hidden_layers": 1}, chat=False).save(tmp_path / "base")
    assert export(model=trained(here, base, max_steps=2).id)["export"]["scores"]["rows_changed"] == 0


def test_a_graph_that_fails_on_a_single_row_is_refused(here, tmp_path, tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    tokens = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.sep_token_id}
    torch.manual_seed(0)
    network = MBartForSequenceClassification(MBartConfig(vocab_size=len(tokenizer), **sizes, **tokens))
    for part in (network, tokenizer):
        part.save_pretrained(tmp_path / "base")
    model = trained(here, tmp_path / "base", max_steps=2)

    with pytest.raises(ExportRefused, match=r"this mbart model fails on 1 row of .* Serve what"):
        export(model=model.id)


def test_a_lost_adapter_is_refused_by_its_score_and_not_stored(here, tiny_model, monkeypatch):
    model = trained(here, tiny_model, lora_rank=4)
    monkeypatch.setattr("prefect_finetune.engine.lora.change_of", lambda layer: 0 * layer.get_delta_weight("default"))
    with pytest.raises(
        ExportRefused, match=r"in onnxruntime, its accuracy is 0\.\d+ against the model's .* max_loss is"
    ):
        export(model=model.id)
    assert finetune.ls("exports")["total"] == 0


@pytest.mark.parametrize(
    ("task", "values", "problem"),
    [
        ("text", {"format": "gguf"}, "exported as onnx, not as gguf"),
        ("text", {"quantize": "q4_k_m"}, "Use int8"),
        ("text", {}, r"needs onnx, which is missing. Install 'prefect-finetune\[onnx\]'"),
        ("instruct", {"quantize": "int8"}, "Use q8_0"),
        ("instruct", {}, "needs llama-server, which is not on the PATH. Install llama.cpp"),
        ("seq2seq", {}, "has no export. Serve what"),
    ],
)
def test_what_cannot_be_exported_is_refused_before_any_work(api, store, task, values, problem, monkeypatch):
    shelf = Shelf(open_store(str(store)))
    model = shelf.model("weights that no engine could load", shelf.dataset(), task=task)
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match=problem):
        export(model=model.id, **values)
