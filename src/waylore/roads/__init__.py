"""Roads that know their surroundings: embeddings, classes, and other taxonomies."""
