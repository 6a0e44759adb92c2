"""The Hub token."""

from prefect.blocks.core import Block
from pydantic import Field, SecretStr

from prefect_finetune.blocks.documents import DEFAULT_NAME, find


class HuggingFaceCredentials(Block):
    """A Hugging Face token, for private and gated models and datasets. Runs use the block named `default`."""

    _block_type_name = "Hugging Face Credentials"
    _block_type_slug = "huggingface-credentials"

    token: SecretStr = Field(description="Paste an access token from huggingface.co/settings/tokens.")


def hub_token() -> str | None:
    """The saved token. None leaves huggingface_hub to its own sources: HF_TOKEN and `hf auth login`."""
    block = find(HuggingFaceCredentials, DEFAULT_NAME)
    return block.token.get_secret_value() if block else None
