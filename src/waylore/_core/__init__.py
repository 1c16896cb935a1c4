"""Arrays, geometry, compilation, threads, boosting and display. No trips or maps."""
