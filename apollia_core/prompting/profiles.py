"""What particular models need, beyond their template, to use tools well."""

from __future__ import annotations

from dataclasses import dataclass

from apollia_core.libllama.model import Model

_SMOLLM2_1_7B_WIDTH = "2048"


@dataclass(frozen=True, slots=True)
class Aids:
    answer_lead: str = ""  # begins each reply to successful results
    # Lists of parameters in place of JSON Schemas, and one call as the example: shown two, it adds a second.
    short_prompt: bool = False


def aids_for(model: Model) -> Aids:
    template = model.metadata("tokenizer.chat_template") or ""
    if "named SmolLM," not in template or "tools" in template:
        return Aids()
    # SmolLM2 was never trained on results. Unless its answer is begun, it repeats the call forever.
    answer_lead = "Here is the answer in plain words:\n\n"
    if model.metadata("llama.embedding_length") != _SMOLLM2_1_7B_WIDTH:
        return Aids(answer_lead)  # The smaller sizes do better with the whole prompt.
    # Chosen on BFCL's tuning cases and on everyday requests.
    return Aids(answer_lead, short_prompt=True)
