"""A frozen language model that reads a trip as a prompt, after the TrajCogn paper."""
