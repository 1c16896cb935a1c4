"""The fast preset: one or two pictures and the facts that matter, within 2,000 tokens."""
