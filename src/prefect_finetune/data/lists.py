from prefect_finetune.data.examples import as_list

__all__ = ["as_list"]
