from prefect_finetune.data.tables import read_rows, stored_schema, write_rows

__all__ = ["read_rows", "stored_schema", "write_rows"]
