"""`python -m waylore` is the `waylore` command."""

from waylore.cli import main

main()
