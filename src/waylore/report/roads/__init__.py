"""Pages on the tables that `waylore.roads` gives."""
