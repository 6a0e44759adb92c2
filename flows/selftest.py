"""`target test`: the self-test as a job on a target, with the offers, caps and retries of any other job."""

from typing import Any

from prefect.artifacts import create_table_artifact

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.coordinator.approval import approved
from prefect_finetune.coordinator.form_flow import run_as_flow
from prefect_finetune.coordinator.preparing import place
from prefect_finetune.errors import TargetError
from prefect_finetune.keys import selftest_key
from prefect_finetune.launch.selftest import as_json
from prefect_finetune.nodes.attempts import attempts
from prefect_finetune.planning.plan import plan_self_test
from prefect_finetune.run import Run
from prefect_finetune.spec.forms import TargetTestParameters
from prefect_finetune.spec.jobs import SelfTestJob
from prefect_finetune.tasks.self_test import self_test


def run_on_target(p: TargetTestParameters, result: dict[str, Any]) -> None:
    """Fills `result` in, also where a check fails."""

    def body(store: FinetuneStore) -> dict[str, Any]:
        target, execution = place(p)
        job = SelfTestJob(store=store.uri, key=selftest_key(execution.run_id), quick=True, only=p.checks or [])
        run = Run(job, execution, p, target, store)
        for attempt in attempts(run, approved(run, plan_self_test(run))):
            with attempt as nodes:
                checks = self_test(run, nodes)
        result.update(as_json(checks), target=target.name, emulated=execution.rehearsal, spend=run.spend.model_dump())
        create_table_artifact(result["checks"], key="self-test", description=f"Of the target {target.name}")
        if failed := [each.name for each in checks if each.status == "failed"]:
            raise TargetError(f'The target "{target.name}" failed its test: {", ".join(failed)}.')
        return result

    run_as_flow("target-test", body)
