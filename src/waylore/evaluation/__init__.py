"""Engines and baselines side by side, on trips that none of them has seen."""
