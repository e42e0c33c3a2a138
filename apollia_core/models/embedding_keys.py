"""GGUF keys of our own, for what the format has no place for. The converter writes them."""

WINDOW = "apollia.embedding.window"
NORMALISE = "apollia.embedding.normalise"
QUERY_PREFIX = "apollia.embedding.query_prefix"
DOCUMENT_PREFIX = "apollia.embedding.document_prefix"
SECOND_SEGMENT = "apollia.rerank.second_segment"  # What to add to a token of the text, after the query.
