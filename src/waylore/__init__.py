"""Answers about trips and roads from raw GPS tracks and an OpenStreetMap extract."""
