"""Shortest paths on a road network."""
