"""The local target."""

import os
import platform
import shutil
import tempfile
from importlib.util import find_spec

import psutil

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.errors import InputError, TargetError
from prefect_finetune.launch.hardware import (
    cpu_has_bf16,
    gpu_memory_mib,
    local_gpus,
    local_hardware,
    ram_mib,
    share_cores,
    topology,
    usable_gpus,
    visible_gpus,
)
from prefect_finetune.spec.compute import Compute
from prefect_finetune.spec.jobs import Execution
from prefect_finetune.spec.plans import Finding, Offer
from prefect_finetune.targets.base import LOCAL, FixedPriceTarget, Unknown, finding


class LocalTarget(FixedPriceTarget):
    """Train on the machine that runs the flow: a worker of the pool `finetune-local`, or your own terminal."""

    _block_type_name = "Finetune Local Target"
    _block_type_slug = "finetune-local-target"
    backend = LOCAL

    @property
    def name(self) -> str:
        return self._block_document_name or LOCAL

    def offers(self, compute: Compute, store: FinetuneStore) -> list[Offer]:
        # With no GPU the count stays unknown: a rehearsal needs none, and `local_hardware` refuses the rest.
        gpus = local_gpus()
        shape = {"gpus": len(gpus), "gpu": gpus[0], "gpu_memory_mib": gpu_memory_mib(gpus[0])} if gpus else {}
        cpu = {"vcpus": psutil.cpu_count(), "memory_mib": ram_mib(), "cpu_bf16": cpu_has_bf16()}
        disk_mib = shutil.disk_usage(tempfile.gettempdir()).free // 2**20
        return [self._offer(platform.node(), disk_mib=disk_mib, **cpu, **shape)]

    @property
    def has_deepspeed(self) -> bool:
        return find_spec("deepspeed") is not None

    @property
    def default_gpus(self) -> int:
        return len(local_gpus())

    def require_fit(self, execution: Execution) -> None:
        super().require_fit(execution)
        local_hardware(execution.compute, execution.emulate_gpus)
        execution.tracking.require_usable()

    def share(self, execution: Execution, runs: int) -> list[dict[str, str]]:
        """Divide this machine's cores and GPUs."""
        threads = share_cores(topology(), runs * execution.compute.ranks)[1]
        cores = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}
        each = execution.compute.gpus
        if execution.rehearsal or not each:
            return [cores] * runs
        gpus = list(visible_gpus())
        if runs * each > len(gpus):
            raise InputError(
                f"concurrency: {runs} trials of {each} GPUs each need more than this machine's {len(gpus)}. "
                "Lower concurrency or gpus."
            )
        return [cores | {"CUDA_VISIBLE_DEVICES": ",".join(gpus[n * each :][:each])} for n in range(runs)]

    def check(self, store: FinetuneStore, thorough: bool) -> list[Finding]:
        def worker() -> str:
            try:
                return self.live_workers()
            except TargetError as error:
                raise Unknown(f"{error} `prefect-finetune run` needs none.") from None

        if not thorough:
            return []
        return [finding("GPUs", lambda: ", ".join(usable_gpus()) or "none"), finding("worker", worker)]
