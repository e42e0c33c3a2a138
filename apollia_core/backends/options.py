"""The options that every remote backend takes."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from apollia_core.backends.pricing import Price
from apollia_core.schemas.validation import describe_errors


@with_config(ConfigDict(extra="forbid"))
class RemoteOptions(TypedDict, total=False):
    base_url: str | None
    api_key: str | None
    api_key_env: str
    embedding_model: str
    context_length: Annotated[int, Field(gt=0, strict=True)] | None
    timeout: Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]
    max_retries: Annotated[int, Field(ge=0, le=100, strict=True)]
    max_connections: Annotated[int, Field(gt=0, strict=True)]
    price: Price | None
    extra_body: dict[str, Any]


_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def checked(kind: type[RemoteOptions], options: RemoteOptions) -> RemoteOptions:
    try:
        valid: RemoteOptions = _adapter(kind).validate_python(options)
    except ValidationError as error:
        problem = describe_errors(error)
    else:
        return valid
    raise ValueError(problem)  # Out here it has no __context__, which would hold the key.
