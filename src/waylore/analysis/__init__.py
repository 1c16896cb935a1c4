"""The main job, evaluation, and the choice of engine."""
