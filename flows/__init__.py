"""Prefect flows: one per deployment, and the job that runs on a target's machine."""

import os

from prefect_finetune.collector import collect_rarely

if "PREFECT__FLOW_RUN_ID" in os.environ:  # a worker's process, which exists for one flow run
    collect_rarely()
