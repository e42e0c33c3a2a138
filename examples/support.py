"""A support agent over a database. It sees only this customer's orders, and a refund needs approval.

python examples/support.py ["Where is order A-17?"] [--model REF]

The conversation is kept in support.json, so the next run continues it.
"""

import argparse
import asyncio
import sqlite3
from pathlib import Path

from apollia_core import Conversation, Ctx, Runtime, ToolCall, ToolError, react, tool
from apollia_core.models import resolve

SYSTEM = "You help the customers of a shop. Use your tools, and then answer in one sentence."
ORDERS = [("A-17", "ana", "in transit in Lyon"), ("A-18", "ana", "delivered"), ("B-2", "ben", "packed")]


async def get_order_status(ctx: Ctx, order_id: str) -> str:
    """Say where an order is."""
    query = "SELECT status FROM orders WHERE id = ? AND customer = ?"
    if row := ctx.deps["db"].execute(query, (order_id, ctx.deps["customer"])).fetchone():
        return f"Order {order_id} is {row[0]}."
    raise ToolError(f"This customer has no order {order_id}.")


@tool(dangerous=True)
async def refund_order(ctx: Ctx, order_id: str) -> str:
    """Refund an order."""
    await get_order_status(ctx, order_id)  # Refuses another customer's order.
    with ctx.deps["db"] as db:
        db.execute("UPDATE orders SET status = 'refunded' WHERE id = ?", (order_id,))
    return f"Order {order_id} is refunded."


def approve(call: ToolCall) -> bool:
    return input(f"Run {call.name} {call.arguments}? [y/N] ").strip().lower() == "y"


async def main(question: str, model: str) -> None:
    with sqlite3.connect("support.db") as db:
        db.execute("CREATE TABLE IF NOT EXISTS orders (id PRIMARY KEY, customer, status)")
        db.executemany("INSERT OR IGNORE INTO orders VALUES (?, ?, ?)", ORDERS)
    saved = Path("support.json")
    history = Conversation.load(saved) if saved.exists() else Conversation()
    async with Runtime(model=resolve(model, progress=True)) as runtime:
        ctx = runtime.context(tools=[get_order_status, refund_order], deps={"db": db, "customer": "ana"})
        print(await react(ctx, SYSTEM, question, history=history, approve=approve, temperature=0))
    history.save(saved)
    db.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Ask a shop's support agent.")
    parser.add_argument("question", nargs="?", default="Where is order A-17?")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    asyncio.run(main(**vars(parser.parse_args())))
