"""Stands in for text in the store's indexes. Stored files depend on it."""

from hashlib import blake2b


def digest(text: str, size: int = 8) -> bytes:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=size).digest()


def number(text: str) -> int:
    """The digest as one of SQLite's integers."""
    return int.from_bytes(digest(text), "little", signed=True)
