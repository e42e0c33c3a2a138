"""The words that `react` adds to a conversation."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Advice:
    """Give it to `react` as `advice=`, to reword or translate these sentences. An empty one is left out."""

    # After the system prompt, when there are tools.
    guidance: str = ""
    # After a failed call's error.
    invalid_arguments: str = "The tool did not run. Call it again with corrected arguments."
    exception: str = "The call failed. If you guessed an argument, look it up with another tool first."
    tool_error: str = ""
    timeout: str = "It may still be running, or may have had its effect. Check that before you call it again."
    repeated_failure: str = "This same call has failed before. Change the arguments, or use another tool."
    # As a user's message, when the same calls have given the same results three times.
    repeated_result: str = (
        "These calls keep giving the same results. Unless you are waiting for them to change, "
        "give your final answer now."
    )
    # Whether the model is shown an exception's last frames.
    traceback: bool = False
