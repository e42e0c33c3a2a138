"""One reading of JSON Schema, for prompts, grammars, validation and the parser."""
