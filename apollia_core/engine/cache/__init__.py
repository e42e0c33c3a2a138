"""What the KV cache holds, and which of it a new request can reuse."""
