"""Terminals for the numbers that a schema allows, written plainly or with an exponent."""

from __future__ import annotations

from collections.abc import Callable
from decimal import Decimal

from apollia_core.types import JsonSchema

MOST_DIGITS = 40  # before the point, and after it. A 128-bit integer has 39.

_FRACTION = rf"(\.[0-9]{{1,{MOST_DIGITS}}})?"
_SMALL_EXPONENT = "[eE][+-]?[0-9]{1,2}"
# With one digit before the point, and within the range of a float.
_SCIENTIFIC = (
    rf"[1-9]{_FRACTION}({_SMALL_EXPONENT}|[eE][+-]?([012][0-9]{{2}}|30[0-7])|[eE]-(30[89]|31[0-9]|32[0-4]))"
    rf"|1(\.[0-7][0-9]{{0,{MOST_DIGITS}}})?[eE]\+?308"
)
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")


def number(schema: JsonSchema, *, is_integer: bool) -> str:
    bounds = {keyword: Decimal(repr(schema[keyword])) for keyword in _BOUNDS if keyword in schema}
    digits = max([MOST_DIGITS, *(bound.adjusted() + 1 for bound in bounds.values())])
    shape = f"(0|[1-9][0-9]{{0,{digits - 1}}})"
    if not is_integer:
        shape += f"{_FRACTION}{'' if bounds else f'({_SMALL_EXPONENT})?'}|{_SCIENTIFIC}"
    is_signed = all(bounds.get(keyword, -1) < 0 for keyword in _BOUNDS[:2])
    conditions = [f"/{'-?' if is_signed else ''}({shape})/"]
    for keyword, bound in bounds.items():
        below = _signed_below(bound, keyword in ("maximum", "exclusiveMinimum"), _magnitude_below)
        conditions.append(below if "max" in keyword.lower() else f"~{below}")
    return " & ".join(conditions)


# What follows is right only for well-formed numbers, which the shape above has made sure of.


def _signed_below(bound: Decimal, inclusive: bool, magnitude: Callable[[Decimal, bool], str]) -> str:
    negative = '"-" /.*/' if bound > 0 else f'"-" (~{magnitude(-bound, not inclusive)})'
    return f"({negative} | {magnitude(bound, inclusive)})" if bound >= 0 else f"({negative})"


def _magnitude_below(bound: Decimal, inclusive: bool) -> str:
    plain = _plain_below(bound, inclusive)
    if not bound:
        return plain
    power = Decimal(bound.adjusted())
    mantissa = _plain_below(
        Decimal((0, bound.as_tuple().digits, 1 - len(bound.as_tuple().digits))), inclusive
    )
    smaller, no_larger = (_signed_below(power, or_equal, _exponent_below) for or_equal in (False, True))
    return f"({plain} | /[0-9.]+[eE]/ {smaller} | {mantissa} /[eE]/ {no_larger})"


def _exponent_below(bound: Decimal, inclusive: bool) -> str:
    return rf"(/\+?0*/ {_plain_below(bound, inclusive)})"


def _plain_below(bound: Decimal, inclusive: bool) -> str:
    """Digits, perhaps with a point. They are less if they are fewer, or at the first that differs."""
    whole, _, fraction = f"{bound.copy_abs():f}".partition(".")
    fraction = fraction.rstrip("0")
    wholes = [f"[0-9]{{1,{len(whole) - 1}}}"] if len(whole) > 1 else []
    wholes += [
        f"{whole[:at]}[0-{int(digit) - 1}][0-9]{{{len(whole) - at - 1}}}"
        for at, digit in enumerate(whole)
        if digit != "0"
    ]
    options = [rf"({'|'.join(wholes)})(\.[0-9]*)?"] if wholes else []
    for at, digit in enumerate(fraction):
        start = rf"{whole}\.{fraction[:at]}"
        options += [start if at else whole, *([f"{start}[0-{int(digit) - 1}][0-9]*"] if digit != "0" else [])]
    if inclusive:
        options.append(rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0*)?")
    return f"/{'|'.join(options) or 'never'}/"
