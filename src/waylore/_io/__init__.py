"""Atomic writes, the cache, result tables, limits on input and spilling to disk."""
