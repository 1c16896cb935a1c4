"""Simulated trips on a real map, for trying Waylore without data of one's own."""
