"""GGUF exports, through llama.cpp's own converter and server, and through Ollama."""

import shutil
from pathlib import Path

import httpx
import pytest
from transformers import AutoTokenizer

from prefect_finetune import api as finetune
from prefect_finetune.engine import lora
from prefect_finetune.engine.export import gguf
from prefect_finetune.engine.files import ModelFiles
from prefect_finetune.errors import ExportRefused, InputError
from prefect_finetune.exports.scores import require_faithful
from prefect_finetune.flows.export import model as export
from prefect_finetune.spec.exports import Exporting, ExportScores, Measured
from tests.support import missing
from tests.support.bench import Bench
from tests.support.language import FACT_ROWS, SMOL, make_small_smollm
from tests.support.processes import command, free_ports, responds, running, wait_for

pytestmark = [pytest.mark.llama, pytest.mark.xdist_group("llama")]
CHAT = [
    {"role": "user", "content": "cat"},
    {"role": "assistant", "content": "purrs"},
    {"role": "user", "content": "dog"},
]


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    if not (shutil.which("llama-server") and shutil.which("ollama")):
        missing("needs llama.cpp and Ollama")
    return Bench(tmp_path_factory.mktemp("gguf"))


@pytest.fixture(scope="module")
def model(bench):
    """A small SmolLM2, whose adapter has learned eight answers."""
    rows = [*FACT_ROWS, {"prompt": "elk", "completion": "says 🦌"}]
    return bench.train(
        bench.conversations(rows),
        make_small_smollm(bench.scratch()),
        max_steps=100,
        lr=3e-3,
        lora_rank=16,
        batch_size=9,
    )


def through_llama_server(file, messages, folder):
    url = f"http://127.0.0.1:{(port := free_ports(1)[0])}"
    with running(["llama-server", "--model", file, "--jinja", "--port", port, "-c", 512], folder / "server.log"):
        wait_for(lambda: responds(f"{url}/health"), "llama-server")
        request = {"messages": messages, "temperature": 0, "max_tokens": 400}
        reply = httpx.post(f"{url}/v1/chat/completions", json=request, timeout=300).json()
        text = httpx.post(f"{url}/apply-template", json=request).json()["prompt"]
        tokens = httpx.post(f"{url}/tokenize", json={"content": text, "add_special": True}).json()["tokens"]
        assert reply["usage"]["prompt_tokens"] == len(tokens)
        return tokens, reply["choices"][0]


def test_a_quantised_export_answers_and_stops_in_llama_server_and_ollama(here, model, tmp_path):
    scores = export(model=model.id, quantize="q8_0", output=str(folder := tmp_path / "gguf"))["export"]["scores"]
    assert sorted(each.name for each in folder.iterdir()) == ["Modelfile", "model.gguf"]
    assert scores["rows_changed"] == 0
    assert scores["export"]["scores"]["loss"] == pytest.approx(scores["original"]["scores"]["loss"], abs=0.02)
    assert scores["export"]["bytes"] < scores["original"]["bytes"]

    tokenizer = AutoTokenizer.from_pretrained(model.uri)
    tokens, choice = through_llama_server(folder / "model.gguf", CHAT[2:], tmp_path)
    assert tokens == tokenizer.apply_chat_template(CHAT[2:], add_generation_prompt=True)["input_ids"]
    assert choice["message"]["content"] == "barks loudly"
    assert choice["finish_reason"] == "stop"

    settings = {"OLLAMA_HOST": f"127.0.0.1:{free_ports(1)[0]}", "OLLAMA_NO_CLOUD": 1, "HOME": tmp_path}
    url = f"http://{settings['OLLAMA_HOST']}/api"

    def chat(messages, **options):
        request = {"model": "facts", "messages": messages, "stream": False, "options": {"temperature": 0}} | options
        return httpx.post(f"{url}/chat", json=request, timeout=120).json()

    with running(["ollama", "serve"], tmp_path / "ollama.log", **settings):
        wait_for(lambda: responds(f"{url}/version"), "Ollama")
        assert command("ollama", "create", "facts", "-f", folder / "Modelfile", **settings).status == 0
        assert (reply := chat(CHAT[2:]))["message"]["content"] == "barks loudly"
        assert reply["done_reason"] == "stop"
        assert reply["prompt_eval_count"] == len(tokens)
        for messages in (CHAT, [{"role": "system", "content": 'Say """{{ . }}'}, *CHAT]):
            wanted = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            assert chat(messages, _debug_render_only=True)["_debug_info"]["rendered_template"] == wanted


def no_change(layer):
    return 0 * layer.get_delta_weight("default")


@pytest.mark.parametrize(
    "fault",
    [
        (lora, "change_of", no_change),
        (gguf, "with_fixed_date", lambda template: template.replace("message['content']", "'?'")),
    ],
    ids=["a lost adapter", "a wrong template"],
)
def test_a_planted_fault_is_refused_by_its_score(here, model, fault, monkeypatch):
    monkeypatch.setattr(*fault)
    monkeypatch.setattr(gguf, "_require_known", lambda *_: None)  # it takes seconds, and other tests have it
    before = finetune.ls("exports")["total"]
    with pytest.raises(ExportRefused, match=r"in llama\.cpp, its loss is .* and max_loss is 0\.05"):
        export(model=model.id)
    assert finetune.ls("exports")["total"] == before


def test_a_template_that_the_model_shrugs_off_is_refused_by_its_tokens():
    same = Measured(scores={"loss": 1.0}, bytes=1, speed=1)
    found = {"original": same, "export": same, "differences": {"loss": {"difference": 0, "interval": [0, 0]}}}
    scores, options = ExportScores(split="validation", rows=9, rows_changed=9, **found), Exporting(format="gguf")
    require_faithful(scores.model_copy(update={"rows_with_tools": 9}), options)
    with pytest.raises(ExportRefused, match="9 of 9 rows get other prompt tokens than in training"):
        require_faithful(scores, options)


def test_an_unknown_tokenizer_is_refused_before_any_weights_are_loaded(here, tiny_lm, monkeypatch):
    model = here.train(here.conversations(FACT_ROWS), tiny_lm, max_steps=1)
    monkeypatch.delattr(ModelFiles, "stored_network")
    with pytest.raises(InputError, match=r"converter does not know this llama model or its tokenizer \(.+\)\. Set"):
        export(model=model.id)


@pytest.mark.slow
def test_a_fine_tuned_smollm2_gets_its_training_prompt_and_stops(here, tmp_path):
    from huggingface_hub import snapshot_download

    base = Path(snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"]))
    model = here.train(here.conversations(FACT_ROWS), base, max_steps=12, lr=2e-3, lora_rank=8)
    export(model=model.id, output=str(tmp_path / "gguf"))
    tokens, choice = through_llama_server(tmp_path / "gguf/model.gguf", CHAT[2:], tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(model.uri)
    assert tokens == tokenizer.apply_chat_template(CHAT[2:], add_generation_prompt=True)["input_ids"]
    (row,) = here.predict([{"prompt": "dog"}], model)
    assert choice["message"]["content"] == row["prediction"]
    assert choice["finish_reason"] == "stop"
