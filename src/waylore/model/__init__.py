"""Fitting, `auto`'s choice, wrappers round estimators, and saved models."""
