"""What every system is given: prompts, tools, cases, vectors and models."""
