"""Traj-MLLM: a trip as map pictures and text, put to a vision-language model."""
