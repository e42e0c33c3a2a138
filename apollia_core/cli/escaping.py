"""Text from a model or a tool must not drive the terminal."""

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
_REORDERING = [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]  # They could disguise a call to approve.
_SURROGATES = range(0xD800, 0xE000)
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in (*_CONTROLS, *_REORDERING, *_SURROGATES)}
_ESCAPES |= {ord("\n"): "\n", ord("\t"): "\t", ord("\r"): ""}


def printable(text: str) -> str:
    """`text` with its control characters spelt out. It works by character, so on any piece of a stream."""
    return text.translate(_ESCAPES)
