"""The first entrypoint in prefect.yaml, which lets `prefect deploy --all` work on a fresh server.

That command refuses a work pool that does not exist. Loading the entrypoint is all that it does before it looks.
"""

import atexit
import sys

from prefect_finetune.flows.finetune import glue

__all__ = ["glue"]

if "prefect.cli" in sys.modules and "deploy" in sys.argv:
    from prefect_finetune.deployments.install import install_local_pool, install_weekly_schedule

    install_local_pool()
    atexit.register(install_weekly_schedule)  # only then is there a deployment to add it to
