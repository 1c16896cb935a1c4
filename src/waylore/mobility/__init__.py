"""What trips say about a place: road speeds, stays, summaries and flows."""
