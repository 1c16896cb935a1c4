"""Classifying roads into five classes, and finding the tags that look wrong."""
