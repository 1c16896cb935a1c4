"""The apostrophe that keeps a spreadsheet from running a CSV cell as a formula, and its removal."""

import polars as pl


def _needs_guard(text: pl.Expr) -> pl.Expr:
    # Text that looks guarded is guarded again, so that it can be told from text that was.
    return text.str.contains(r"^'*[=+\-@\t\r]") & ~text.str.contains(r"^[+-][\d.]*$")


def guarded(text: pl.Expr) -> pl.Expr:
    """Text with an apostrophe before what would be a formula."""
    return pl.when(_needs_guard(text)).then(text.str.replace("^", "'")).otherwise(text)


def unguarded(text: pl.Expr) -> pl.Expr:
    """The text that `guarded` was given."""
    rest = text.str.strip_prefix("'")
    return pl.when(_needs_guard(rest)).then(rest).otherwise(text)
