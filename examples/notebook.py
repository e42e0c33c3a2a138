"""An agent that remembers, from one run to the next, what it was told.

python examples/notebook.py "My locker is number 48."
python examples/notebook.py "Which locker is mine?"
python -m apollia_core chat --agent examples/notebook.py --memory notebook.db
"""

import argparse
import asyncio

from apollia_core import Ctx, Runtime, agent, on_message, run_agent
from apollia_core.models import resolve


@agent("notebook", "1.0", "Keeps notes and answers from them.", memory_namespace="notes")
class Notebook:
    @on_message
    async def reply(self, message: str, ctx: Ctx) -> str:
        assert ctx.memory is not None
        if not message.endswith("?"):
            await ctx.memory.record(message)
            return "Noted."
        notes = [hit["content"] for hit in await ctx.memory.search(message, limit=3)]
        system = "Answer in one sentence, from the user's notes:\n" + "\n".join(notes)
        response = await ctx.llm.chat(system, message, temperature=0, max_tokens=60)
        return response.content


async def main(message: str, model: str, memory: str) -> None:
    async with Runtime(model=resolve(model, progress=True)) as runtime:
        print(await run_agent(runtime, Notebook, message, memory=memory))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Tell an agent something, or ask it a question.")
    parser.add_argument("message")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--memory", default="notebook.db")
    asyncio.run(main(**vars(parser.parse_args())))
