"""The one way to a model: `LlmProxy`, and the router behind it."""
