"""The only code that loads torch. `launch` runs it as a subprocess: `python -m prefect_finetune.engine JOB`."""
