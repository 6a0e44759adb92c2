"""A language model behind an API."""

from prefect.blocks.core import Block
from pydantic import Field, SecretStr

from prefect_finetune.blocks.documents import find
from prefect_finetune.errors import InputError
from prefect_finetune.scores.endpoint import Endpoint

SCHEME = "llm://"


class LlmEndpoint(Block):
    """An OpenAI-compatible endpoint with its key. A run names it as llm://NAME, and cannot send the key elsewhere."""

    _block_type_name = "Finetune LLM Endpoint"
    _block_type_slug = "finetune-llm-endpoint"

    url: str = Field(description="Requests go to this address, such as https://api.openai.com/v1.")
    api_key: SecretStr | None = Field(default=None, description="It is sent to that address as a bearer token.")
    model: str | None = Field(default=None, description="Ask this model, unless a run names another.")
    temperature: float | None = Field(
        default=None, ge=0, description="None is sent unless you set it, since reasoning models refuse one."
    )
    requests_at_once: int = Field(default=4, ge=1, le=64, description="At most this many are under way together.")
    requests_per_minute: float | None = Field(default=None, gt=0, description="A run sends no more than this.")
    input_price: float | None = Field(default=None, ge=0, description="Dollars for a million tokens that it reads.")
    output_price: float | None = Field(default=None, ge=0, description="Dollars for a million tokens that it writes.")


def endpoint_at(parameter: str, url: str, model: str | None = None) -> Endpoint:
    """`parameter` is the one that holds the URL. Only a block has a key."""
    name = url.removeprefix(SCHEME)
    block = find(LlmEndpoint, name) if url.startswith(SCHEME) else LlmEndpoint(url=url)
    if not block:
        raise InputError(f'{parameter}: there is no Finetune LLM Endpoint block "{name}". Save one, or check the name.')
    model = model or block.model
    if not model:
        raise InputError(f'{parameter}: the endpoint needs a model. Set one in its block, "{name}".')
    has_prices = block.input_price is not None and block.output_price is not None
    return Endpoint(
        parameter=parameter,
        url=block.url,
        model=model,
        api_key=block.api_key.get_secret_value() if block.api_key else None,
        temperature=block.temperature,
        requests_at_once=block.requests_at_once,
        requests_per_minute=block.requests_per_minute,
        prices=(block.input_price or 0, block.output_price or 0) if has_prices else None,
    )
