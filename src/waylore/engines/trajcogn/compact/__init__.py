"""The `compact` preset: small recurrent encoders of fixes and of routes, and their heads."""
