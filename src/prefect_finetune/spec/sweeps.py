from prefect_finetune.kinds.sweeps import SweepForm as SweepForm
from prefect_finetune.kinds.sweeps import SweepParameters as SweepParameters
