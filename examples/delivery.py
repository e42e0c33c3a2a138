"""An agent that looks up an order with a tool, and answers from the result.

python examples/delivery.py [ORDER_ID] [--model REF]
"""

import argparse
import asyncio
import random

from apollia_core import Runtime, react
from apollia_core.harness.events import Event, Token, ToolCalled, ToolReturned
from apollia_core.models import DEFAULT_CHAT_MODEL, resolve

__all__ = ["get_delivery_status"]  # What `apollia-core chat --tools` takes from this file.

SYSTEM = "You track parcels. Look the order up, then tell the customer where it is."
CITIES = ["Lyon", "Nantes", "Lille", "Bordeaux", "Toulouse", "Rennes", "Dijon", "Grenoble"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]


def get_delivery_status(order_id: str, detailed: bool = False) -> str:
    """Say where an order is."""
    carrier = random.Random(order_id)  # Stands in for a carrier's API: each id has its own status.
    status = f"Order {order_id} is in {carrier.choice(CITIES)} and will arrive on {carrier.choice(DAYS)}."
    return f"{status} It weighs {carrier.randint(1, 20)} kg." if detailed else status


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
        ctx = runtime.context(tools=[get_delivery_status], on_event=show)
        question = f"Where is order {order_id}?"
        print(f"> {question}", flush=True)
        await react(ctx, SYSTEM, question, temperature=0, tool_choice="required", max_tokens=200)
        print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Ask an agent where an order is.")
    parser.add_argument(
        "order_id", nargs="?", default=f"{random.choice('ABCDEF')}-{random.randint(10, 9999)}"
    )
    parser.add_argument("--model", default=DEFAULT_CHAT_MODEL)
    asyncio.run(main(**vars(parser.parse_args())))
