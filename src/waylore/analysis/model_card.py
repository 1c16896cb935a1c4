"""A model as a table in a notebook."""

from waylore._core.display import as_figure, by_kind, counted, html_table
from waylore.analysis.model import Model


def model_card(model: Model) -> str:
    """What it is made of, what it learned from, and how well it did."""
    engines = ", ".join(f"{member.weight:.0%} {member.engine}" for member in model.members)
    facts, record = [("engine", engines if len(model.members) > 1 else model.engine)], model.record
    if not record:
        return html_table(f"{model.task.name} model, not fitted", (), facts)
    kind = "simulated trips" if record["simulated"] else "trips"
    facts.append((kind, by_kind(record["trips"].items())))
    if (place := model.place) is not None:
        facts.append(("area", f"{place.box} ({place.timezone})"))
        if len(place.known):
            facts.append(("roads seen", f"{counted(len(place.known), 'segment')}, {place.profile}"))
    facts += [(f"validation {name}", as_figure(value)) for name, value in record["scores"].items()]
    return html_table(f"{model.task.name} model", (), facts)
