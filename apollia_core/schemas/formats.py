"""The values of `format` that are enforced. Any other is only a hint to the model."""

from __future__ import annotations

from typing import NamedTuple


class Format(NamedTuple):
    pattern: str  # of the whole string, in what ECMA-262 and Python's ASCII mode have in common
    hint: str = ""  # how to write one, where a model tends to copy another form from its input


_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
OFFSET = f"(?:[Zz]|[+-]{_MINUTE})"
# RFC 3339 demands the offset. A model that was given none would have to invent it.
_TIME = rf"{_MINUTE}:[0-5]\d(?:\.\d{{1,9}})?{OFFSET}?"

_SECONDS = r"\d{1,9}(?:\.\d{1,9})?S"
_HOURS = rf"T(?:\d{{1,9}}H(?:\d{{1,9}}M)?(?:{_SECONDS})?|\d{{1,9}}M(?:{_SECONDS})?|{_SECONDS})"
_DAYS = r"(?:\d{1,6}Y(?:\d{1,6}M)?(?:\d{1,8}D)?|\d{1,6}M(?:\d{1,8}D)?|\d{1,8}D|\d{1,7}W)"

_HEX = "[0-9a-fA-F]"
_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"


def _ipv6() -> str:
    options = [f"(?:{_GROUP}:){{6}}(?:{_GROUP}:{_GROUP}|{_IPV4})"]
    for before in range(8):  # groups before the `::`
        room = 7 - before
        ends = [
            f"(?:{_GROUP}:){{0,{room - size}}}{end}"
            for size, end in enumerate((_GROUP, _IPV4), 1)
            if room >= size
        ]
        options.append(f"{':'.join([_GROUP] * before)}::(?:{'|'.join([*ends, ''])})")
    return f"(?:{'|'.join(options)})"


FORMATS = {
    "date": Format(_DATE, "YYYY-MM-DD"),
    "time": Format(_TIME, "HH:MM:SS"),
    "date-time": Format(f"{_DATE}[Tt]{_TIME}", "YYYY-MM-DDTHH:MM:SS"),
    "duration": Format(f"-?P(?:{_DAYS}(?:{_HOURS})?|{_HOURS})", "ISO 8601, such as P2D or PT1H30M"),
    "email": Format(r"[^\s@]+@[^\s@.]+(?:\.[^\s@.]+)*"),
    "hostname": Format(rf"{_LABEL}(?:\.{_LABEL})*\.?"),
    "ipv4": Format(_IPV4),
    "ipv6": Format(_ipv6()),
    "ipvanyaddress": Format(f"(?:{_IPV4}|{_ipv6()})"),
    "uri": Format(r"[a-zA-Z][a-zA-Z0-9+.-]*:\S+"),  # People and models leave accents in addresses.
    "uuid": Format(f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"),
} | {
    f"uuid{version}": Format(f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}")
    for version in range(1, 9)
}
