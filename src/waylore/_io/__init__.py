"""Atomic writes, the cache, result tables, manifests, limits on input and spilling to disk."""
