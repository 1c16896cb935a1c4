"""A reader for each format, and the parsers of columns, times and coordinates that they share."""
