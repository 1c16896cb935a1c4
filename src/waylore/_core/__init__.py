"""Arrays, geometry, compiling, threads and progress. Nothing here knows of trips or maps."""
