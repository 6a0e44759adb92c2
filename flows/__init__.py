"""Prefect flows, one for each deployment."""

import os

from prefect_finetune.collector import collect_rarely

if "PREFECT__FLOW_RUN_ID" in os.environ:  # a worker's process, which exists for one flow run
    collect_rarely()
