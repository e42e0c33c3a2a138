"""The wire formats. Each reads a request as the arguments of `LlmProxy`, and writes the events of a reply."""
