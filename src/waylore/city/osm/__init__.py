"""OpenStreetMap files: decoding, filtering by area and tag, and what the tags mean."""
