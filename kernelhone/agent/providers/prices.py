"""List prices, from the table that genai-prices ships. Nothing is fetched."""

from contextlib import suppress

import genai_prices
from genai_prices.types import PriceCalculation


def cost(model: str, url: str, **tokens: int) -> float | None:
    """`tokens` has genai-prices' names, whose `input_tokens` includes cache reads and writes."""
    price = _price(model, url, genai_prices.Usage(**tokens))
    return float(price.total_price) if price else None


def charges_for_cache_writes(model: str, url: str) -> bool:
    price = _price(model, url, genai_prices.Usage(input_tokens=0))
    return bool(price and price.model_price.cache_write_mtok)


def _price(model: str, url: str, usage: genai_prices.Usage) -> PriceCalculation | None:
    with suppress(LookupError):
        return genai_prices.calc_price(usage, model, provider_api_url=url)
    # An unknown host that serves a closed model is a gateway to its maker. Open weights have no one price.
    for maker in ("openai", "anthropic"):
        with suppress(LookupError):
            return genai_prices.calc_price(usage, model, provider_id=maker)
    return None
