"""Statistics and gradient boosting: quick to fit, and the yardstick for the language models."""
