"""What particular models need, beyond their template, to use tools well."""

from __future__ import annotations

from dataclasses import dataclass

from apollia_core.libllama.model import Model

_SMOLLM2_1_7B_WIDTH = "2048"


@dataclass(frozen=True, slots=True)
class Aids:
    answer_lead: str = ""  # begins each reply to successful results
    call_reluctance: float = 0  # comes off the logit of opening a reply to the user with a call


def aids_for(model: Model) -> Aids:
    template = model.metadata("tokenizer.chat_template") or ""
    if "named SmolLM," not in template or "tools" in template:
        return Aids()
    return Aids(
        # SmolLM2 was never trained on results. Unless its answer is begun, it repeats the call forever.
        answer_lead="Here is the answer in plain words:\n\n",
        # The 1.7B calls tools that do not fit, though less surely than those that do. The smaller sizes
        # are unsure of every call.
        call_reluctance=2.5 if model.metadata("llama.embedding_length") == _SMOLLM2_1_7B_WIDTH else 0,
    )
