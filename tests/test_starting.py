"""What a run's jobs share: the models that they fetch."""

from pathlib import Path

from prefect_finetune.launch.engine import keeping_models
from prefect_finetune.store.folder import FolderBackend
from tests.support.language import FACT_ROWS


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
