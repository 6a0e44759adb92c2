"""Prefect flows: one per deployment, and the job that runs on a target's machine."""

import gc
import os

# A worker's process exists for one flow run. Collecting would only go over the imports' objects, again and again.
if "PREFECT__FLOW_RUN_ID" in os.environ:
    gc.freeze()
    gc.set_threshold(100_000)
