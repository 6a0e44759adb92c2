"""`serve`, through real sockets on loopback."""

import json
import os
import signal
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

from prefect_finetune import api as steps
from prefect_finetune.errors import InputError
from prefect_finetune.serve import chat
from prefect_finetune.serve.batching import Answered
from prefect_finetune.store.tags import set_tag, undo_move
from tests.support.bench import Bench, is_rank
from tests.support.environment import STORE
from tests.support.intents import intents
from tests.support.processes import free_ports, process_tree, responds, running, wait_for

ROW = {"rows": [{"text": "a red cat"}]}
TOKEN = "a token that is long enough"


@pytest.fixture(scope="module")
def _two_models(tmp_path_factory, tiny_model):
    bench = Bench(tmp_path_factory.mktemp("served"))
    dataset = bench.of_rows(intents(60))
    return bench, [bench.train(dataset, tiny_model, max_steps=steps, max_length=16) for steps in (1, 2)]


@pytest.fixture
def models(_two_models, monkeypatch):
    bench, models = _two_models
    monkeypatch.setenv(STORE, bench.store.uri)
    return bench.store, models


def test_it_follows_its_tag_and_back_and_drops_no_request(models, tmp_path):
    store, (old, new) = models
    set_tag(store, "live", old.path)
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    log = tmp_path / "served.jsonl"
    stop = threading.Event()

    def keep_asking(number):
        answers = []
        with httpx.Client(timeout=120) as client:
            while not stop.wait(0.02):
                row = {"id": f"{number}-{len(answers)}", "text": "the blue dog"}
                answer = client.post(f"{url}/predict", json={"rows": [row]}).raise_for_status().json()
                assert answer["rows"][0].items() >= (row | {"model_id": answer["model"]}).items()
                answers.append(answer["model"])
        return answers

    def wait_until_served(model):
        wait_for(lambda: httpx.post(f"{url}/predict", json=ROW, timeout=120).json()["model"] == model.id, "the model")

    words = ["prefect-finetune", "serve", "live", "--port", port, "--gpus=0", "--log", log]
    with running(words, tmp_path / "log") as server, ThreadPoolExecutor(4) as threads:
        wait_for(lambda: "Serving live" in (tmp_path / "log").read_text() or server.poll() is not None, "the server")
        clients = [threads.submit(keep_asking, number) for number in range(4)]
        try:
            set_tag(store, "live", new.path)
            wait_until_served(new)
            undo_move(store, "live")
            wait_until_served(old)
        finally:
            stop.set()
        answers = [client.result() for client in clients]
        undo_move(store, "live")
        wait_for(lambda: httpx.get(f"{url}/health").status_code == 503, "the withdrawal")
        assert "stands for no model" in httpx.post(f"{url}/predict", json=ROW).json()["error"]["message"]
        server.send_signal(signal.SIGTERM)
        assert server.wait(60) == 0

    assert {model for each in answers for model in each} == {old.id, new.id}
    logged = [json.loads(line) for line in log.read_text().splitlines()]
    assert sum("id" in row for row in logged) == sum(map(len, answers))
    assert logged[0].keys() >= {"text", "served_at", "served_by"}
    assert stat.S_IMODE(log.stat().st_mode) == 0o600
    assert not responds(f"{url}/health")


def test_bad_requests_are_refused_and_cost_the_others_nothing(models):
    _, (model, _) = models
    with steps.serve(model.id, port=0, gpus=0) as url, httpx.Client(base_url=url, timeout=120) as client:
        assert client.get("/health").json() == {"status": "ok", "model": model.id, "tag": None, "problem": None}
        for content, status, problem in [
            ("rows", 400, "must be a JSON object"),
            ("[" * 100_000, 400, "must be a JSON object"),
            ('{"rows": []}', 400, "a list of rows"),
            ('{"rows": ["red"]}', 400, "a list of rows"),
            ('{"rows": [{"body": "red"}]}', 400, 'needs "text", and one has "body"'),
            ('{"rows": [{"text": ["red"]}]}', 400, "must hold text"),
            (json.dumps({"rows": ROW["rows"] * 257}), 413, "256 rows"),
            (json.dumps({"rows": [{"text": "a" * 2**20}]}), 413, "1,048,576 bytes"),
        ]:
            answer = client.post("/predict", content=content)
            assert answer.status_code == status
            assert problem in answer.json()["error"]["message"]
        assert client.post("/v1/chat/completions", json={"messages": []}).status_code == 400
        assert client.post("/predict", json=ROW, headers={"Origin": "https://example.com"}).status_code == 403
        assert client.post("/predict", json=ROW, headers={"Host": "example.com"}).status_code == 403

        bodies = [ROW, {"rows": [{"body": "red"}]}, {"rows": [{"text": None}]}, {"rows": [{"text": "red " * 99}]}] * 8
        with ThreadPoolExecutor(16) as threads:
            answers = list(threads.map(lambda body: client.post("/predict", json=body), bodies))
        assert [each.status_code for each in answers] == [200, 400, 200, 200] * 8
        usual = answers[0].json()["rows"][0].keys()
        for body, answer in zip(bodies[::4], answers[::4], strict=True):
            assert answer.json()["rows"][0].keys() == usual, f"its neighbours give {body} no further columns"
        assert answers[2].json()["rows"][0]["reason"] == "no_text"
        assert answers[3].json()["rows"][0]["cut"] is True
        odd = client.post("/predict", content=r'{"rows": [{"text": "\ud800 red", "prediction": NaN}]}').json()
        assert odd["rows"][0]["prediction_2"] in ("stop", "go", "wait")

        for process in filter(is_rank, process_tree(os.getpid())):
            process.kill()
            psutil.wait_procs([process], timeout=5)
        wait_for(lambda: client.post("/predict", json=ROW).status_code == 200, "a new engine")


def test_only_a_token_opens_it_to_other_machines(models):
    _, (model, _) = models
    with pytest.raises(InputError, match="so it needs a token"), steps.serve(model.id, host="0.0.0.0"):
        pass
    with pytest.raises(InputError, match="16 characters"), steps.serve(model.id, token="short"):
        pass
    with steps.serve(model.id, port=0, gpus=0, token=TOKEN) as url:
        for wrong in ({}, {"Authorization": "Bearer other"}):
            assert httpx.post(f"{url}/predict", json=ROW, headers=wrong).status_code == 401
        assert httpx.post(f"{url}/predict", json=ROW, headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 200
        assert httpx.get(f"{url}/health").json() == {"status": "ok"}
        with pytest.raises(InputError, match="cannot be used"), steps.serve(model.id, port=httpx.URL(url).port):
            pass


def test_openais_own_client_chats_with_it(taught, monkeypatch):
    bench, model = taught
    monkeypatch.setenv(STORE, bench.store.uri)
    with steps.serve(model.id, port=0, gpus=0) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

        def ask(text, **options):
            return client.chat.completions.create(model="any", messages=[{"role": "user", "content": text}], **options)

        assert [each.id for each in client.models.list()] == [model.id]
        with ThreadPoolExecutor(3) as threads:
            replies = [each.choices[0].message.content for each in threads.map(ask, ["cat", "dog", "owl"])]
        assert replies == ["purrs", "barks loudly", "hoots at night"]
        cut = ask("owl", max_tokens=2, n=1)
        assert cut.choices[0].finish_reason == "length"
        assert cut.usage.completion_tokens == 2
        chunks = list(ask("owl", stream=True))
        assert len(chunks) > 3
        assert "".join(each.choices[0].delta.content or "" for each in chunks) == "hoots at night"
        assert chunks[-1].choices[0].finish_reason == "stop"
        sampled = [ask("yak", temperature=2, seed=seed, max_tokens=8).choices[0].message.content for seed in (1, 1, 2)]
        assert sampled[0] == sampled[1] != sampled[2]
        for text, options, problem in [
            ("cat", {"stop": ["r"]}, "stop: this server does not have it"),
            ("cat " * 5000, {"stream": True}, "longer than the model reads"),
        ]:
            with pytest.raises(openai.BadRequestError, match=problem):
                ask(text, **options)
        assert ask("cat").choices[0].message.content == "purrs"


def test_a_tools_call_has_openais_form():
    row = {"prediction": "", "finish_reason": "stop", "tool_calls": [{"name": "look", "arguments": {"at": 1}}]}
    message, reason = chat._message(Answered("id", [row], [(1, 1)]))
    (call,) = openai.types.chat.ChatCompletionMessage.model_validate(message).tool_calls
    assert reason == "tool_calls"
    assert json.loads(call.function.arguments) == {"at": 1}
