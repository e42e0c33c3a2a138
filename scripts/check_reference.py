"""Checks converted models against transformers. Exits with 1 if any disagrees.

    python scripts/check_reference.py [--reference-python PATH] [--tiny] [--chat ...] [--embedders ...]

The reference side needs torch and transformers, which may live in another interpreter.
With no check named, all but --large are run.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))  # For the tests' tiny checkpoints.

GRANITE = "ibm-granite/granite-4.0-350m"
CHAT_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", GRANITE]
EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "ibm-granite/granite-embedding-278m-multilingual",
]
RERANKERS = ["cross-encoder/mmarco-mMiniLMv2-L12-H384-v1", "cross-encoder/ms-marco-MiniLM-L6-v2"]
MAX_LOGIT_ERROR = 0.05
MAX_LOGPROB_ERROR = 0.02
PREFIXES = {"intfloat/e5-small-v2": {"query": "query: ", "document": "passage: "}}  # From its model card.
MIN_COSINE = 0.999
MAX_DIVERGENCE = 0.1  # Nats a token, between four-bit weights and the originals.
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
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "The weather in a city.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Its name, such as Orléans."}},
                "required": ["city"],
            },
        },
    }
]
QUESTION = {"role": "user", "content": "What is the weather in Besançon?"}
CALL = {"name": "get_weather", "arguments": {"city": "Besançon"}}
# For templates that list tools: a call, and the answer after its result.
TOOL_CONVERSATIONS = [
    [QUESTION],
    [
        QUESTION,
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "1", "type": "function", "function": CALL}],
        },
        {"role": "tool", "tool_call_id": "1", "content": '{"sky": "clear", "celsius": 21}'},
    ],
]
PASSAGE = (
    "The Loire is the longest river in France. It rises in the Massif Central, flows north to Orléans, and "
    "then turns west through Tours and Nantes to the Atlantic. Ses châteaux attirent chaque année des "
    "millions de visiteurs.\n\ndef add(a, b):\n    return a + b\n\nprint(add(120, 3))  # 123\n"
)
# "the" is one token in each vocabulary, so these fill a window, pass it by one token, and fill several.
LONG_TEXTS = [
    *(" ".join(["the"] * count) for size in (128, 256, 512) for count in (size - 2, size - 1)),
    " ".join(SENTENCES[:3] * 3),
    " ".join(SENTENCES * 5),
]
TEXTS = ["", "a", *SENTENCES, *LONG_TEXTS]


def reference_prompts(tokenizer):
    cases = [(messages, None) for messages in CONVERSATIONS]
    if "tools" in tokenizer.chat_template:
        # A template that drops calls is repaired by us, so its prompt differs on purpose.
        count = 2 if "tool_calls" in tokenizer.chat_template else 1
        cases += [(messages, TOOLS) for messages in TOOL_CONVERSATIONS[:count]]
    return [
        {
            "messages": messages,
            "tools": tools,
            "prompt": tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True)["input_ids"],
        }
        for messages, tools in cases
    ]


def reference_tokens(tokenizer):
    return [tokenizer(text, add_special_tokens=False)["input_ids"] for text in TEXTS]


def reference_chat(name):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    cases = reference_prompts(tokenizer)
    for case in cases:
        prompt = torch.tensor([case["prompt"]])
        output = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), do_sample=False, max_new_tokens=NEW_TOKENS
        )
        case["reply"] = tokenizer.decode(output[0, prompt.shape[1] :], skip_special_tokens=True)
    return {"cases": cases, "tokens": reference_tokens(tokenizer)}


def reference_logprobs(name, cases):
    """For each prompt and reply, the log probabilities of the tokens that are asked about at each place."""
    import torch
    from transformers import AutoModelForCausalLM

    model, results = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), []
    for prompt, places in cases:
        with torch.no_grad():
            logits = model(torch.tensor([prompt + [ids[0] for ids in places]])).logits[
                0, len(prompt) - 1 : -1
            ]
        results += logits.log_softmax(1).gather(1, torch.tensor(places)).tolist()
    return results


def reference_large(name, logits_file):
    import numpy as np
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    passage = tokenizer(PASSAGE)["input_ids"]
    with torch.no_grad():
        np.save(logits_file, model(torch.tensor([passage])).logits[0].float().numpy())
    return {"cases": reference_prompts(tokenizer), "tokens": reference_tokens(tokenizer), "passage": passage}


def reference_tiny(root, tokens):
    """Each checkpoint's logits. It is also saved again, with the config.json that transformers writes."""
    import torch
    from transformers import AutoModelForCausalLM

    logits = {}
    for folder in sorted(Path(root).iterdir()):
        model, problems = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        if any(problems.values()):
            raise ValueError(f"{folder.name} is not laid out as transformers expects: {problems}")
        logits[folder.name] = model(torch.tensor([tokens]), use_cache=False).logits[0].tolist()
        saved = folder.with_name(f"{folder.name}-saved")
        model.save_pretrained(saved)
        for file in folder.glob("tokenizer*.json"):
            shutil.copy(file, saved)
    return logits


def reference_qwen_tokenizer(folder):
    """Qwen's tokenizer class over Granite's merges, which join digits and so show a wrong splitter."""
    from transformers import Qwen2Tokenizer
    from transformers.utils import cached_file

    model = json.loads(Path(cached_file(GRANITE, "tokenizer.json")).read_text("utf-8"))["model"]
    merges = [tuple(pair.split(" ") if isinstance(pair, str) else pair) for pair in model["merges"]]
    tokenizer = Qwen2Tokenizer(vocab=model["vocab"], merges=merges)
    tokenizer.save_pretrained(folder)
    return {"size": len(tokenizer), "tokens": reference_tokens(tokenizer)}


def reference_embeddings(name):
    """Mean or first-token pooling, over the windows that docs/models.md describes."""
    import torch
    from transformers import AutoModel, AutoTokenizer
    from transformers.utils import cached_file

    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModel.from_pretrained(name, dtype=torch.float32),
    )
    window = json.loads(Path(cached_file(name, "sentence_bert_config.json")).read_text())["max_seq_length"]
    first, last = tokenizer("")["input_ids"]
    by_first = json.loads(Path(cached_file(name, "1_Pooling/config.json")).read_text())[
        "pooling_mode_cls_token"
    ]

    @torch.no_grad()
    def embed(text, prefix):
        tokens, repeated, total = tokenizer(prefix + text)["input_ids"][1:-1], [], 0
        while True:
            room = window - 2 - len(repeated)
            part, tokens = tokens[:room], tokens[room:]
            states = model(torch.tensor([[first, *repeated, *part, last]])).last_hidden_state
            pooled = states[0, 0] if by_first else states[0].mean(0)
            total += max(len(part), 1) * torch.nn.functional.normalize(pooled, dim=0)
            if not tokens:
                return (total / total.norm()).tolist()
            repeated = tokenizer(prefix.rstrip())["input_ids"][1:-1]

    prefixes = PREFIXES.get(name, {"document": ""})
    return {kind: [embed(text, prefix) for text in TEXTS] for kind, prefix in prefixes.items()}


def reference_scores(name):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        return [
            [model(**tokenizer(query, text, return_tensors="pt")).logits.item() for text in SENTENCES]
            for query in SENTENCES[:5]
        ]


def check_tokens(name, path, expected):
    from apollia_core.libllama.model import Model
    from apollia_core.libllama.vocabulary import Vocabulary

    model = Model(path, vocab_only=True)
    vocabulary = Vocabulary(model)
    same = sum(agrees(vocabulary.tokenize(text), ids) for text, ids in zip(TEXTS, expected, strict=True))
    model.close()
    print(f"{name}: of {len(TEXTS)} texts, {same} have the same tokens")
    return same == len(TEXTS)


def build_prompts(path, cases):
    from apollia_core.libllama.model import Model
    from apollia_core.libllama.vocabulary import Vocabulary
    from apollia_core.llm.tools import tool_specs
    from apollia_core.prompting.builder import PromptBuilder
    from apollia_core.types import Request

    model = Model(path, vocab_only=True)
    builder = PromptBuilder(model, Vocabulary(model), context_length=1024, profile="default")
    prompts = [builder.build(Request(case["messages"], tool_specs(case["tools"] or ()))) for case in cases]
    model.close()
    return prompts


def check_prompts(name, prompts, cases):
    same = sum(agrees(list(ours.tokens), case["prompt"]) for ours, case in zip(prompts, cases, strict=True))
    with_tools = sum(bool(case["tools"]) for case in cases)
    print(f"{name}: of {len(cases)} conversations ({with_tools} with tools), {same} have the same prompt")
    return same == len(cases)


def check_chat(name, reference):
    from apollia_core import Runtime
    from apollia_core.llm.tools import tool_specs
    from apollia_core.models import resolve
    from apollia_core.toolcalls.parser import ToolCallParser

    expected = reference(reference_chat, name)
    path, cases = resolve(f"{name}:F16", progress=True), expected["cases"]
    prompts = build_prompts(path, cases)
    passed = [check_tokens(name, path, expected["tokens"]), check_prompts(name, prompts, cases)]
    same = 0
    with Runtime(path, context_length=1024) as runtime:
        for case, prompt in zip(cases, prompts, strict=True):
            tools = tool_specs(case["tools"] or ())
            parser = ToolCallParser(prompt.dialect, tools)
            events = parser.feed(case["reply"]) + parser.close()
            text = "".join(event.text for event in events if event.kind == "text")
            calls = [(event.name, event.arguments) for event in events if event.kind == "call"]
            ours = runtime.blocking.complete(
                case["messages"], tools=tools, temperature=0, max_tokens=NEW_TOKENS
            )
            our_calls = [(call.name, call.arguments) for call in ours.tool_calls]
            same += agrees((ours.content.strip(), our_calls), (text.strip(), calls))
    print(f"{name}: of {len(cases)} conversations, {same} have the same reply")
    return all(passed) and same == len(cases)


def check_logprobs(name, reference):
    """In prose, and under a grammar, where tokens are forced and drafted."""
    import numpy as np

    from apollia_core import Runtime

    calls = [(messages, {}) for messages in CONVERSATIONS[:4]]
    calls += [([QUESTION], {"schema": TOOLS[0]["function"]["parameters"]})]
    calls += [([QUESTION], {"choices": ["It is sunny in Besançon.", "It rains."]})]
    cases, ours = [], []
    with Runtime(f"{name}:F16", context_length=1024) as runtime:
        for messages, options in calls:
            prompt = runtime.blocking.preview(messages, **options).tokens
            reply = runtime.blocking.complete(
                messages, temperature=0, max_tokens=NEW_TOKENS, top_logprobs=3, **options
            )
            cases.append((prompt, [[each.id for each in (token, *token.top)] for token in reply.logprobs]))
            ours += [[each.logprob for each in (token, *token.top)] for token in reply.logprobs]
    errors = np.abs(np.array(ours) - reference(reference_logprobs, name, cases))
    print(
        f"{name}: over {len(ours)} tokens, log probabilities differ by at most {errors[:, 0].max():.4f}, "
        f"and those of the three likeliest by {errors.max():.4f}"
    )
    return errors.max() <= MAX_LOGPROB_ERROR


def check_large(name, reference):
    import numpy as np

    from apollia_core.models import resolve
    from tests.models.logits import by_llama_cpp

    with tempfile.TemporaryDirectory() as folder:
        expected = reference(reference_large, name, f"{folder}/logits.npy")
        theirs = np.load(f"{folder}/logits.npy")
    path, cases = resolve(f"{name}:Q4_K_M", progress=True), expected["cases"]
    passed = [check_tokens(name, path, expected["tokens"])]
    passed.append(check_prompts(name, build_prompts(path, cases), cases))
    ours, theirs = (
        logits - np.logaddexp.reduce(logits, axis=1, keepdims=True, dtype=np.float64)
        for logits in (by_llama_cpp(path, expected["passage"]), theirs)
    )
    divergence = (np.exp(theirs) * (theirs - ours)).sum(1).mean()
    same = (ours.argmax(1) == theirs.argmax(1)).sum()
    print(
        f"{name}: at Q4_K_M, of {len(ours)} positions, {same} have the same likeliest token; "
        f"the mean KL divergence from bfloat16 is {divergence:.3f}"
    )
    return all(passed) and divergence <= MAX_DIVERGENCE


def check_tiny(reference):
    from apollia_core.models import resolve
    from tests.models import logits
    from tests.models.tiny import VARIANTS, write_checkpoint

    passed = []
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, APOLLIA_CACHE=scratch):
        root = Path(scratch, "checkpoints")
        folders = [write_checkpoint(root / name, **config) for name, config in VARIANTS.items()]
        expected = reference(reference_tiny, str(root), logits.TOKENS)
        for folder in folders:
            ours = [logits.by_llama_cpp(resolve(f"{folder}{suffix}:F32")) for suffix in ("", "-saved")]
            converted = max(logits.error(each, expected[folder.name]) for each in ours)
            oracle = logits.error(logits.by_numpy(folder), expected[folder.name])
            print(f"{folder.name}: logits differ by at most {converted:.4f}; the tests' own by {oracle:.6f}")
            passed.append(converted <= logits.TOLERANCE and oracle <= logits.TOLERANCE / 100)

        qwen = reference(reference_qwen_tokenizer, f"{scratch}/tokenizer")
        folder = write_checkpoint(root / "qwen", **VARIANTS["qwen2"] | {"vocab_size": qwen["size"]})
        shutil.copytree(f"{scratch}/tokenizer", folder, dirs_exist_ok=True)
        passed.append(check_tokens("Qwen's tokenizer", resolve(f"{folder}:F16"), qwen["tokens"]))
    return all(passed)


def agrees(ours, reference):
    if ours != reference:
        print(f"  ours:      {ours!r}\n  reference: {reference!r}")
    return ours == reference


def check_embedder(name, reference):
    import anyio
    import numpy as np

    from apollia_core.embedding.embedder import Embedder

    expected = reference(reference_embeddings, name)

    async def lowest_cosine(quantisation):
        embedder = Embedder(f"{name}:{quantisation}")
        cosines = [(await embedder.embed(TEXTS, kind=kind) * expected[kind]).sum(1) for kind in expected]
        embedder.close()
        return np.min(cosines)

    f16, q8 = anyio.run(lowest_cosine, "F16"), anyio.run(lowest_cosine, "Q8_0")
    print(f"{name}: lowest cosine over {len(TEXTS)} texts is {f16:.6f} at F16, {q8:.6f} at Q8_0")
    return f16 >= MIN_COSINE


def check_reranker(name, reference):
    import anyio
    import numpy as np

    from apollia_core.embedding.reranker import Reranker

    expected = np.array(reference(reference_scores, name))

    async def largest_error(quantisation):
        reranker = Reranker(f"{name}:{quantisation}")
        scores = np.array([await reranker.score(query, SENTENCES) for query in SENTENCES[:5]], np.float64)
        reranker.close()
        return np.abs(np.log(scores / (1 - scores)) - expected).max()

    f16, q8 = anyio.run(largest_error, "F16"), anyio.run(largest_error, "Q8_0")
    print(f"{name}: the largest error in {expected.size} logits is {f16:.3f} at F16, {q8:.3f} at Q8_0")
    return f16 <= MAX_LOGIT_ERROR


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--reference-python", default=sys.executable, help="has torch and transformers")
    parser.add_argument("--tiny", action="store_true", help="each architecture's logits, on random weights")
    parser.add_argument("--chat", nargs="*", default=[], help="repositories or folders: replies at F16")
    parser.add_argument("--logprobs", nargs="*", default=[], help="likewise: log probabilities at F16")
    parser.add_argument("--large", nargs="*", default=[], help="likewise: prompts, and one pass at Q4_K_M")
    parser.add_argument("--embedders", nargs="*", default=[], help="likewise: vectors")
    parser.add_argument("--rerankers", nargs="*", default=[], help="likewise: a cross-encoder's logits")
    parser.add_argument("--as-reference", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_reference:
        function, *arguments = options.as_reference
        print(json.dumps(globals()[function](*arguments)))
        return 0
    if not any(value for name, value in vars(options).items() if name != "reference_python"):
        options.tiny, options.chat, options.embedders = True, CHAT_MODELS, EMBEDDERS
        options.rerankers, options.logprobs = RERANKERS, CHAT_MODELS

    def reference(function, *arguments):
        call = json.dumps([function.__name__, *arguments])
        command = [options.reference_python, __file__, "--as-reference", call]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    passed = [check_tiny(reference)] if options.tiny else []
    passed += [check_chat(name, reference) for name in options.chat]
    passed += [check_logprobs(name, reference) for name in options.logprobs]
    passed += [check_large(name, reference) for name in options.large]
    passed += [check_embedder(name, reference) for name in options.embedders]
    passed += [check_reranker(name, reference) for name in options.rerankers]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
