"""A language model behind an API."""

from prefect.blocks.core import Block
from pydantic import Field, SecretStr

from prefect_finetune.blocks.documents import find
from prefect_finetune.errors import InputError
from prefect_finetune.scores.judge import Endpoint

_SCHEME = "llm://"


class LlmEndpoint(Block):
    """An OpenAI-compatible endpoint with its key. A run names it as llm://NAME, and cannot send the key elsewhere."""

    _block_type_name = "Finetune LLM Endpoint"
    _block_type_slug = "finetune-llm-endpoint"

    url: str = Field(description="Requests go to this address, such as https://api.openai.com/v1.")
    api_key: SecretStr | None = Field(default=None, description="It is sent to that address as a bearer token.")
    model: str | None = Field(default=None, description="Ask this model, unless a run names another.")


def endpoint_at(url: str, model: str | None) -> Endpoint:
    """Only a block has a key."""
    key = None
    if url.startswith(_SCHEME):
        name = url.removeprefix(_SCHEME)
        block = find(LlmEndpoint, name)
        if not block:
            raise InputError(
                f'judge_url: there is no Finetune LLM Endpoint block "{name}". Save one, or check the name.'
            )
        url = block.url
        model = model or block.model
        key = block.api_key
    if not model:
        raise InputError("judge_model: the judge needs a model. Set it, here or in the endpoint's block.")
    return Endpoint(url, model, key.get_secret_value() if key else None)
