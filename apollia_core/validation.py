"""How a failed validation is reported."""

from pydantic import ValidationError


def describe_errors(error: ValidationError) -> str:
    """Name each field and its fault. The values are left out: they may be long, or secret."""
    return "; ".join(f"{'.'.join(map(str, e['loc'])) or 'value'}: {e['msg']}" for e in error.errors())
