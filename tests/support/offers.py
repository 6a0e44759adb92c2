"""Runs and offers for tests of decisions."""

from prefect_finetune.kinds.classify.glue import GLUE
from prefect_finetune.run import Run
from prefect_finetune.spec.compute import Budget, Compute
from prefect_finetune.spec.jobs import Execution, Key, TrainJob
from prefect_finetune.spec.parameters import Recipe
from prefect_finetune.spec.plans import Offer
from prefect_finetune.spec.references import DatasetInfo, DatasetRef, ModelSource

SHAPE = {"gpus": 4, "gpu": "A10G", "gpu_memory_mib": 22888, "vcpus": 48, "memory_mib": 196608, "idle_seconds": 1800}
SPOT = Offer(instance="g5.12xlarge", spot=True, price=2, **SHAPE)
ON_DEMAND = Offer(instance="g5.12xlarge", spot=False, price=6, **SHAPE)


def make_run(gpus=2, version="bert", **recipe):
    splits = {"train": {"rows": 1600, "labelled": 1600}, "validation": {"rows": 100, "labelled": 100}}
    job = TrainJob(
        store="",
        key=Key(stage="fine-tune", digest="k", inputs={}),
        dataset=DatasetRef(id="d", uri="", info=DatasetInfo(**GLUE["mrpc"].model_dump(), splits=splits)),
        model=ModelSource(origin="hub", name="bert", version=version),
        recipe=Recipe(**recipe),
    )
    return Run(job, Execution(compute=Compute(gpus=gpus)), Budget(), None, None)
