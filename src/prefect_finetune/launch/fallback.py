"""Starting the engine again in a leaner layout, for when it runs out of memory and cannot recover by itself."""

from collections.abc import Callable

from prefect_finetune.errors import OutOfMemory
from prefect_finetune.launch.engine import Listen
from prefect_finetune.spec.jobs import Event, Fallbacks, Job, Note, RawResult
from prefect_finetune.spec.plans import Layout


def run_within_memory(job: Job, listen: Listen, launch: Callable[[Job, Listen], RawResult]) -> RawResult:
    offered: list[list[Layout]] = []

    def hear(event: Event) -> None:
        if isinstance(event, Fallbacks):
            offered.append(event.layouts)
        else:
            listen(event)

    while True:
        offered.clear()
        try:
            return launch(job, hear)
        except OutOfMemory as error:
            if not offered:
                raise OutOfMemory(f"{error} Choose a smaller model, or a machine with more memory.") from None
            left = min(offered, key=len)  # ranks fall back on their own, and the leanest counts
            if not left:
                raise OutOfMemory(
                    f"{error} Even one row at a time does not fit. Lower max_length, leave gradient_checkpointing "
                    "unset, set strategy=fsdp, or choose a smaller model or a machine with more memory."
                ) from None
            listen(Note(message=f"{error} It starts again here, with: {left[0]}.", level="warning"))
            job = job.model_copy(update={"hardware": job.hardware.with_layout(left[0])})
