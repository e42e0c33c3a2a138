from tests.conftest import anyio_backend, chat_model, embedding_model

__all__ = ["anyio_backend", "chat_model", "embedding_model"]
