"""What a reply costs: by a price that the user gave, or by the offline table of genai-prices."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, ClassVar

from apollia_core.types import Usage

if TYPE_CHECKING:
    from genai_prices.types import PriceCalculation


@dataclass(frozen=True, slots=True)
class Tokens:
    """A provider's counts. `prompt` includes both kinds of cached token, and `completion` reasoning."""

    prompt: int = 0
    completion: int = 0
    cache_read: int = 0
    cache_write: int = 0


@dataclass(frozen=True, slots=True)
class Price:
    """US dollars per million tokens. Cached tokens cost the input price unless they have their own."""

    input_per_mtok: float
    output_per_mtok: float
    cache_read_per_mtok: float | None = None
    cache_write_per_mtok: float | None = None

    __pydantic_config__: ClassVar[dict[str, str]] = {"extra": "forbid"}

    def __post_init__(self) -> None:
        for field in fields(self):
            if not 0 <= (getattr(self, field.name) or 0) < math.inf:
                raise ValueError(f"{field.name} must be a number of at least 0")

    def of(self, tokens: Tokens) -> float:
        read, write = self.cache_read_per_mtok, self.cache_write_per_mtok
        return (
            (tokens.prompt - tokens.cache_read - tokens.cache_write) * self.input_per_mtok
            + tokens.cache_read * (self.input_per_mtok if read is None else read)
            + tokens.cache_write * (self.input_per_mtok if write is None else write)
            + tokens.completion * self.output_per_mtok
        ) / 1e6


FREE = Price(0, 0)


@dataclass(frozen=True, slots=True)
class ListedPrice:
    """A model's entry in the table, whose rates may depend on the length of the prompt."""

    provider: str
    model: str
    url: str | None = None  # If there is one, it decides whose table applies.

    def of(self, tokens: Tokens) -> float | None:
        entry = self.entry(tokens)
        return float(entry.total_price) if entry else None

    def entry(self, tokens: Tokens) -> PriceCalculation | None:
        import genai_prices

        usage = genai_prices.Usage(
            input_tokens=tokens.prompt,
            output_tokens=tokens.completion,
            cache_read_tokens=tokens.cache_read,
            cache_write_tokens=tokens.cache_write,
        )
        try:
            if self.url:
                return genai_prices.calc_price(usage, self.model, provider_api_url=self.url)
            return genai_prices.calc_price(usage, self.model, provider_id=self.provider)
        except (LookupError, ValueError):  # An unknown model, or counts that contradict each other.
            return None


def priced(usage: Usage, price: object) -> Usage:
    """`usage`, with its cost filled in if it has none and `price` can tell."""
    tokens = Tokens(usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens)
    if usage.cost_usd is not None or not isinstance(price, Price | ListedPrice):
        return usage
    # With no counts, only a free model has a known cost.
    return usage if tokens == Tokens() and price != FREE else replace(usage, cost_usd=price.of(tokens))
