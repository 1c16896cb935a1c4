"""Turns the rows that were read into trips: groups, sorts, cuts and names them."""
