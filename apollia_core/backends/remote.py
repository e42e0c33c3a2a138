from typing import Protocol


class SecretSource(Protocol):
    def get(self, key: str, /) -> str | None: ...


class Remote:
    """What the backends that speak HTTP share."""
