"""Reads the JSON body of a request."""

from __future__ import annotations

import codecs
import functools
import json
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import from_json

from apollia_core.serve.parts import ApiError, logger, unsupported

Json = dict[str, Any]
Objects = Annotated[list[Json], Field(fail_fast=True)]

# They concern billing, tracing, storage, speed or what a reply reports, and leave the answer as it is.
_WITHOUT_EFFECT = frozenset(
    """access_programs billing_policy cache_control cache_prompt cache_salt client_metadata diagnostics
    id_slot include_obfuscation inference_geo keep_alive metadata prediction priority prompt_cache_key
    prompt_cache_options prompt_cache_retention request_id return_progress safety_identifier service_tier
    speed storage_routing store timings_per_token user user_profile_id workspace_id""".split()  # noqa: SIM905
)


class Fields(BaseModel):
    """An unknown parameter may be one that would change the result, so it is refused."""

    model_config = ConfigDict(extra="forbid", strict=True)

    ignored: ClassVar[frozenset[str]] = frozenset()  # besides those that no endpoint needs
    neutral: ClassVar[Json] = {}  # taken only with the value that asks for nothing; None if there is none

    @classmethod
    def read(cls, body: bytes) -> Self:
        return cls.of(parameters(body))

    @classmethod
    def of(cls, fields: Json) -> Self:
        given = without_nulls(fields)
        for name in sorted(given.keys() & cls.neutral.keys()):
            if given.pop(name) != (neutral := cls.neutral[name]):
                only = "" if neutral is None else f", except as {json.dumps(neutral)}"
                raise unsupported(name, f"this server does not support it{only}")
        for name in given.keys() & (_WITHOUT_EFFECT | cls.ignored):
            del given[name]
            note_ignored(name)
        return cls.model_validate(given)


@functools.cache
def note_ignored(name: str) -> None:
    """For names of ours, so that a client cannot fill the log."""
    logger.info("the parameter %s has no effect here, and is ignored", name)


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
