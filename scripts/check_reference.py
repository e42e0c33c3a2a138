"""Checks converted models against transformers. Exits with 1 if any disagrees.

    python scripts/check_reference.py [--reference-python PATH]

The reference side needs torch and transformers, which may live in another interpreter.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

CHAT_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct"]
EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
]
PREFIXES = {"intfloat/e5-small-v2": {"query": "query: ", "document": "passage: "}}  # From its model card.
MIN_COSINE = 0.999
NEW_TOKENS = 32

SENTENCES = [
    "What is the capital of France?",
    "Write a Python function that adds two numbers.",
    "Order A-17 (3 items, $1,249.50) shipped on 2026-03-14; it's late, isn't it?",
    "Où est mon colis ? Il devait arriver à Orléans avant Noël.",
    "Le cœur a ses raisons que la raison ne connaît point.",
    "L’ÉTÉ, les élèves déjeunent « à côté » de l'hôtel de ville…",
    "北京是中国的首都，也是一座历史悠久的城市。",
    "我的包裹在哪里？订单号是Ａ１７。",
    "Die Straße nach München ist gesperrt. Привет, мир! 🚚",
    "  def f(x):\n\treturn  x ** 2\r\n\n# spaces,   tabs and lines ",
]
CONVERSATIONS = [
    *([{"role": "user", "content": sentence}] for sentence in SENTENCES),
    [
        {"role": "system", "content": "Tu réponds en français."},
        {"role": "user", "content": "Bonjour !"},
        {"role": "assistant", "content": "Bonjour, que puis-je faire ?"},
        {"role": "user", "content": "\nCite trois villes."},
    ],
]
# "the" is one token in each vocabulary, so these fill a window, pass it by one token, and fill several.
LONG_TEXTS = [
    *(" ".join(["the"] * count) for size in (128, 256, 512) for count in (size - 2, size - 1)),
    " ".join(SENTENCES[:3] * 3),
    " ".join(SENTENCES * 5),
]
TEXTS = ["", "a", *SENTENCES, *LONG_TEXTS]


def reference_chat(name):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    results = []
    for messages in CONVERSATIONS:
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        reply = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)[0, len(prompt) :]
        results.append({"prompt": prompt, "text": tokenizer.decode(reply, skip_special_tokens=True)})
    return results


def reference_embeddings(name):
    """Mean pooling, over the windows that docs/models.md describes."""
    import torch
    from transformers import AutoModel, AutoTokenizer
    from transformers.utils import cached_file

    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModel.from_pretrained(name, dtype=torch.float32),
    )
    window = json.loads(Path(cached_file(name, "sentence_bert_config.json")).read_text())["max_seq_length"]
    first, last = tokenizer("")["input_ids"]

    @torch.no_grad()
    def embed(text, prefix):
        tokens, repeated, total = tokenizer(prefix + text)["input_ids"][1:-1], [], 0
        while True:
            room = window - 2 - len(repeated)
            part, tokens = tokens[:room], tokens[room:]
            states = model(torch.tensor([[first, *repeated, *part, last]])).last_hidden_state
            total += max(len(part), 1) * torch.nn.functional.normalize(states[0].mean(0), dim=0)
            if not tokens:
                return (total / total.norm()).tolist()
            repeated = tokenizer(prefix.rstrip())["input_ids"][1:-1]

    prefixes = PREFIXES.get(name, {"document": ""})
    return {kind: [embed(text, prefix) for text in TEXTS] for kind, prefix in prefixes.items()}


def check_chat(name, expected):
    from apollia_core import Runtime
    from apollia_core.libllama.model import Model
    from apollia_core.libllama.vocabulary import Vocabulary
    from apollia_core.models import resolve
    from apollia_core.prompting.builder import PromptBuilder
    from apollia_core.types import Request

    path = resolve(f"{name}:F16", progress=True)
    model = Model(path, vocab_only=True)
    builder = PromptBuilder(model, Vocabulary(model), context_length=1024)
    prompts = texts = 0
    with Runtime(path, context_length=1024) as runtime:
        for messages, reference in zip(CONVERSATIONS, expected, strict=True):
            tokens = builder.build(Request(messages)).tokens
            text = runtime.blocking.complete(messages, temperature=0, max_tokens=NEW_TOKENS).content
            prompts += agrees(tokens, reference["prompt"])
            texts += agrees(text.strip(), reference["text"].strip())
    model.close()
    print(f"{name}: of {len(expected)} conversations, {prompts} have the same prompt, {texts} the same reply")
    return prompts == texts == len(expected)


def agrees(ours, reference):
    if ours != reference:
        print(f"  ours:      {ours!r}\n  reference: {reference!r}")
    return ours == reference


def check_embedder(name, expected):
    import anyio
    import numpy as np

    from apollia_core.embedding.embedder import Embedder

    async def lowest_cosine(quantisation):
        embedder = Embedder(f"{name}:{quantisation}")
        cosines = [(await embedder.embed(TEXTS, kind=kind) * expected[kind]).sum(1) for kind in expected]
        embedder.close()
        return np.min(cosines)

    f16, q8 = anyio.run(lowest_cosine, "F16"), anyio.run(lowest_cosine, "Q8_0")
    print(f"{name}: lowest cosine over {len(TEXTS)} texts is {f16:.6f} at F16, {q8:.6f} at Q8_0")
    return f16 >= MIN_COSINE


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--reference-python", default=sys.executable, help="has torch and transformers")
    parser.add_argument("--chat", nargs="*", default=CHAT_MODELS, help="repositories or folders")
    parser.add_argument("--embedders", nargs="*", default=EMBEDDERS, help="likewise, with mean pooling")
    parser.add_argument("--as-reference", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_reference:
        side, name = options.as_reference
        print(json.dumps((reference_chat if side == "chat" else reference_embeddings)(name)))
        return 0

    def reference(side, name):
        command = [options.reference_python, __file__, "--as-reference", side, name]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    passed = [check_chat(name, reference("chat", name)) for name in options.chat]
    passed += [check_embedder(name, reference("embed", name)) for name in options.embedders]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
