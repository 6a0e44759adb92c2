"""The self-test task: the quick form, on a target's own machines and store."""

import uuid

from prefect_finetune.launch.selftest import SelfTestRunner
from prefect_finetune.nodes.local import Nodes
from prefect_finetune.report.progress import Monitor
from prefect_finetune.run import Run
from prefect_finetune.spec.jobs import CheckResult, SelfTestJob
from prefect_finetune.tasks.base import step


@step("self-test")
def self_test(run: Run[SelfTestJob], nodes: Nodes) -> list[CheckResult]:
    """Run the self-test. Its models and checkpoints go into a scratch folder of the store, which is then removed."""
    scratch = f"selftests/{uuid.uuid4().hex}"
    job = run.job_for_the_engine(store=f"{run.store.uri}/{scratch}")
    try:
        with Monitor("self-test") as monitor:
            return SelfTestRunner(monitor).run(job, nodes.run)
    finally:
        run.store.opened.backend.delete(scratch)
