"""Simulated trips on a real map, for trying Waylore with nothing of one's own."""
