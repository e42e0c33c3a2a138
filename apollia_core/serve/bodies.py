"""Reads the JSON body of a request."""

from __future__ import annotations

import codecs
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, FailFast
from pydantic_core import from_json

from apollia_core.serve.parts import ApiError

Json = dict[str, Any]
Objects = Annotated[list[Json], FailFast()]


class Fields(BaseModel):
    """An unknown parameter may be one that would change the result, so it is refused."""

    model_config = ConfigDict(extra="forbid", strict=True)


def parameters(body: bytes) -> Json:
    """The parameters that are set: clients send null for the others."""
    try:
        value = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ApiError(400, "the body must be a JSON object")
    return without_nulls(value)


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
