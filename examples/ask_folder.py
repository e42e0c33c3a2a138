"""Answers a question from the .md and .txt files of a folder, and says which passage it used.

python examples/ask_folder.py notes "When are refunds paid?" [--model REF]
"""

import argparse
import asyncio
import tempfile
from pathlib import Path

from apollia_core import Runtime
from apollia_core.models import resolve

SYSTEM = "Answer in one sentence, from these documents alone."


async def main(folder: Path, question: str, model: str) -> None:
    files = [path for path in sorted(folder.rglob("*")) if path.suffix.lower() in (".md", ".txt")]
    texts = {path.relative_to(folder).as_posix(): path.read_text("utf-8-sig") for path in files}
    with tempfile.TemporaryDirectory() as scratch:  # Name a lasting file to embed each document only once.
        async with Runtime(model=resolve(model, progress=True)) as runtime:
            ctx = runtime.context(memory=Path(scratch, "passages.db"))
            assert ctx.memory is not None
            for name, text in texts.items():
                await ctx.memory.add_document(text, source=name)
            if not (hits := await ctx.memory.search(question, mode="hybrid", limit=3)):
                raise SystemExit(f"{folder} has no text in .md or .txt files")
            system = "\n\n".join([SYSTEM, *(f"[{hit['id']}]\n{hit['content']}" for hit in hits)])
            answer = await ctx.llm.chat(system, question, temperature=0, max_tokens=200)
            print(answer.content)

            # The passage that best bears the answer out. A small model would make its own citation up.
            [(best, _)] = await ctx.llm.rerank(answer.content, [hit["content"] for hit in hits], limit=1)
            place = hits[best]["metadata"]
            line = texts[place["source"]].count("\n", 0, place["start"]) + 1
            print(f"Source: {place['source']}, from line {line}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Ask a question about a folder of documents.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    asyncio.run(main(**vars(parser.parse_args())))
