"""Text embeddings and chat models."""
