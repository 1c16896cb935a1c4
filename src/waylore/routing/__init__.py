"""Least-cost paths on a road network."""
