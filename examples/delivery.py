"""An agent that looks up an order's tracking code, follows that parcel, and answers from the result.

python examples/delivery.py [ORDER_ID] [--model REF]
"""

import argparse
import asyncio
import random

from apollia_core import Runtime, react
from apollia_core.harness.events import Event, Token, ToolCalled, ToolReturned
from apollia_core.models import resolve

__all__ = ["get_tracking_code", "track_parcel"]  # What `apollia-core chat --tools` takes from this file.

MODEL = "ibm-granite/granite-4.0-350m"
SYSTEM = (
    "You track parcels. First call get_tracking_code. Then call track_parcel with that code. "
    "Then tell the customer where the parcel is."
)
CITIES = ["Lyon", "Nantes", "Lille", "Bordeaux", "Toulouse", "Rennes", "Dijon", "Grenoble"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]


def get_tracking_code(order_id: str) -> dict[str, str]:
    """Give the tracking code of an order."""
    return {
        "tracking_code": f"TK{random.Random(order_id).randint(10000, 99999)}"
    }  # Stands in for a database.


def track_parcel(tracking_code: str) -> dict[str, str]:
    """Say where a parcel is, given its tracking code."""
    carrier = random.Random(tracking_code)  # Stands in for a carrier's API: each code has its own status.
    return {"city": carrier.choice(CITIES), "arrives": carrier.choice(DAYS)}


def show(event: Event) -> None:
    match event:
        case Token(text):
            print(text, end="", flush=True)
        case ToolCalled(call=call):
            print(f"  call: {call.name} {call.arguments}", flush=True)
        case ToolReturned(content=content):
            print(f"  result: {content}", flush=True)


async def main(order_id: str, model: str) -> None:
    async with Runtime(model=resolve(model, progress=True)) as runtime:
        ctx = runtime.context(tools=[get_tracking_code, track_parcel], on_event=show)
        question = f"Where is order {order_id}?"
        print(f"> {question}", flush=True)
        await react(ctx, SYSTEM, question)
        print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Ask an agent where an order is.")
    parser.add_argument(
        "order_id", nargs="?", default=f"{random.choice('ABCDEF')}-{random.randint(10, 9999)}"
    )
    parser.add_argument("--model", default=MODEL)
    asyncio.run(main(**vars(parser.parse_args())))
