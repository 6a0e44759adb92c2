"""What a run's jobs share: their imports and the models that they fetch, and what goes on beside them."""

import json
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from prefect_finetune.cli.output import Output
from prefect_finetune.cli.run import run_flow
from prefect_finetune.engine.mapped import shard_dtype
from prefect_finetune.engine.networks import Loading
from prefect_finetune.engine.selftest.families import FAMILIES
from prefect_finetune.errors import InputError, Interrupted
from prefect_finetune.kinds import parts_of
from prefect_finetune.kinds.classify import baseline
from prefect_finetune.launch.engine import keeping_models, run_engine
from prefect_finetune.launch.forks import fork_server, forking_engines
from prefect_finetune.scores.progress import HeadStart, hearing_progress, tell_progress
from prefect_finetune.spec.jobs import Progress
from prefect_finetune.spec.references import ModelSource
from prefect_finetune.store.checkpoints import Checkpoints
from prefect_finetune.store.folder import FolderBackend
from tests.support.bench import history, run_here
from tests.support.environment import EMULATE_GPUS
from tests.support.language import FACT_ROWS, make_language_model


def at_step(number, act):
    return lambda event: act() if isinstance(event, Progress) and event.done == number else None


def test_forked_jobs_give_what_fresh_ones_do_and_a_failure_costs_the_next_nothing(bench, tiny_lm, monkeypatch):
    monkeypatch.delenv("FINETUNE_TEST_FORK_SERVERS")  # so that the tests' own stands in for nothing
    dataset = bench.conversations(FACT_ROWS)
    job = bench.train_job(dataset, tiny_lm, max_steps=3)
    endless = bench.train_job(dataset, tiny_lm, max_steps=10**6, eval_steps=10**6)

    with forking_engines():
        forked = run_engine(job, bench.events.append)
        server = psutil.Process(fork_server.get()._running[0].pid)
        with pytest.raises(InputError, match="max_length"):
            run_engine(bench.train_job(dataset, tiny_lm, max_length=10**6), bench.events.append)
        with pytest.raises(Interrupted, match="Stopped after step"):
            run_engine(endless, at_step(2, server.terminate))
        assert Checkpoints(bench.store, endless.key).newest_step() >= 2
        with pytest.raises(Interrupted, match="SIGKILL"):
            run_engine(endless, lambda event: [each.kill() for each in server.children()])
        assert run_engine(job, bench.events.append)["id"] == forked["id"]
        assert server.is_running()

    assert not server.is_running()
    steps = [history(model)["steps"] for model in (bench.store.load(forked["path"]), bench.run(job))]
    assert [each["loss"] for each in steps[0]] == pytest.approx([each["loss"] for each in steps[1]], abs=1e-5)


def test_a_fork_ends_with_its_parent_and_the_next_job_gets_another(bench, tiny_lm):
    dataset = bench.conversations(FACT_ROWS)
    with forking_engines():
        endless = bench.train_job(dataset, tiny_lm, max_steps=10**6, eval_steps=10**6)
        with pytest.raises(Interrupted, match="SIGKILL"):
            run_engine(endless, at_step(2, lambda: fork_server.get()._running[0].kill()))
        assert run_engine(bench.train_job(dataset, tiny_lm, max_steps=1), bench.events.append)["id"]


def test_a_machine_fetches_a_stored_model_once(bench, tiny_lm, monkeypatch):
    dataset = bench.conversations(FACT_ROWS)
    first = bench.train(dataset, tiny_lm, max_steps=1)
    fetched = []
    download = FolderBackend.download
    monkeypatch.setattr(FolderBackend, "download", lambda *given: fetched.append(given[1]) or download(*given))

    with keeping_models() as variables, monkeypatch.context() as patch:
        ((name, folder),) = variables.items()
        patch.setenv(name, folder)
        bench.evaluate(dataset, bench.train(dataset, first, max_steps=1, lora_rank=2), answer_rows=0)

    assert fetched.count(f"{first.path}/model.safetensors") == 1
    assert not Path(folder).exists()


def test_the_baseline_is_fitted_once_and_while_a_gpu_trains(glue, monkeypatch):
    monkeypatch.setenv(EMULATE_GPUS, "true")
    fitted = threading.Event()
    fits = []
    fit = baseline._fit

    def counted(*given):
        fits.append(fit(*given))
        fitted.set()
        return fits[-1]

    def once_fitted(job, *rest):
        assert job.action != "train" or fitted.wait(120)
        return run_here(job, *rest)

    monkeypatch.setattr(baseline, "_fit", counted)
    monkeypatch.setattr("prefect_finetune.nodes.local.run_engine", once_fitted)

    assert glue(gpus=1)["baseline"]["validation"]["accuracy"] > 0
    assert len(fits) == 1


def test_a_head_start_shows_its_progress_and_ends_once_it_is_not_wanted():
    heard = []

    def endless():
        while True:
            tell_progress(0.5, "fitting")
            time.sleep(0.01)

    def hear(*progress):
        heard.append(progress)
        begun.__exit__()

    with hearing_progress(hear), HeadStart(endless) as begun:
        begun.wait()

    assert heard[0] == (0.5, "fitting")


def test_torch_is_imported_ahead_unless_the_command_repeats_the_last_one(monkeypatch):
    began = []
    monkeypatch.setattr("prefect_finetune.cli.run.import_ahead", lambda: began.append(True))
    monkeypatch.setattr("prefect_finetune.cli.run._set_up_logging", print)

    @contextmanager
    def no_server():
        raise InterruptedError
        yield

    def imports_ahead(**values):
        began.clear()
        with pytest.raises(InterruptedError):
            run_flow("demo", values, Output(sys.stdout, as_json=False), no_server())
        return bool(began)

    assert [imports_ahead(seed=seed) for seed in (1, 1, 2, 2)] == [True, False, True, False]


def mapped_and_plain(folder, task, loading):
    files = parts_of(task).load_engine().files(ModelSource(origin="folder", name="base", version="1"), folder)
    return [files.stored_network(each)[0] for each in (replace(loading, mapped=True), loading)]


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.chat])
def test_weights_that_are_left_in_their_files_become_the_plain_ones(tmp_path, name):
    folder = FAMILIES[name].save(tmp_path / "wide")
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)

    lazy, plain = mapped_and_plain(folder, "instruct", Loading(torch.float32))

    matrices = [each for each in lazy.parameters() if each.ndim > 1]
    is_stacked = name == "qwen-3-moe"
    assert {each.dtype for each in matrices} == {torch.float32 if is_stacked else torch.bfloat16}
    weights = {name: each.to(shard_dtype(each) or each.dtype) for name, each in lazy.named_parameters()}
    torch.testing.assert_close(weights, dict(plain.named_parameters()), atol=0, rtol=0)
    torch.testing.assert_close(dict(lazy.named_buffers()), dict(plain.named_buffers()), atol=0, rtol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="it asks which files are mapped")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_such_weights_have_not_been_read(tiny_lm, dtype):
    lazy, _ = mapped_and_plain(tiny_lm, "instruct", Loading(dtype))

    regions = [
        each.addr.split("-") for each in psutil.Process().memory_maps(False) if each.path.startswith(str(tiny_lm))
    ]
    addresses = [each.data_ptr() for each in lazy.parameters() if each.ndim > 1]
    assert all(any(int(start, 16) <= each < int(end, 16) for start, end in regions) for each in addresses)


def test_a_head_that_the_files_do_not_tie_is_kept(tmp_path):
    folder = make_language_model(tmp_path, tie_word_embeddings=False)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))

    lazy, plain = mapped_and_plain(folder, "instruct", Loading(torch.bfloat16))

    assert plain.lm_head.weight is not plain.model.embed_tokens.weight
    torch.testing.assert_close(lazy.bfloat16().state_dict(), plain.state_dict(), atol=0, rtol=0)


def test_a_base_of_another_type_is_converted_before_it_gets_an_adapter(tiny_lm):
    adapted, _ = mapped_and_plain(tiny_lm, "instruct", Loading(torch.bfloat16, frozen=True))
    assert {each.dtype for each in adapted.parameters()} == {torch.bfloat16}
    assert not any(map(shard_dtype, adapted.parameters()))
