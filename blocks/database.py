"""The database that a `sql://` source names."""

from typing import Any

from prefect_finetune.blocks.documents import find
from prefect_finetune.errors import InputError


def database(name: str) -> Any:
    """Return the SQLAlchemy engine of a saved block."""
    from prefect_sqlalchemy import SqlAlchemyConnector

    block = find(SqlAlchemyConnector, name)
    if not block:
        raise InputError(f'There is no SQLAlchemy Connector block "{name}". Save one, or check the name.')
    try:
        return block.get_engine()
    except ImportError as error:
        raise InputError(f'The block "{name}" needs the driver {error.name}. Install it.') from None
