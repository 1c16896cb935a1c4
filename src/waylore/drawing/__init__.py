"""Pictures of trips, drawn from the extract."""
