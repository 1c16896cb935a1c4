"""`serve`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from waylore.cli.options import MapFlags, ReadFlags


def serve(
    *,
    mapping: MapFlags,
    model: Annotated[
        list[Path] | None,
        Option(help="A model's folder, or a folder of them; repeatable. Taken up when replaced."),
    ] = None,
    recent: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Adjust for the traffic met by the trips that appear here."),
    ] = None,
    host: Annotated[
        str, Option(help="The address. One that others can reach needs WAYLORE_TOKEN or --open.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65_535, help="0 picks a free one.")] = 5000,
    workers: Annotated[
        int, Option(min=1, help="Processes; each holds the map and the models.")
    ] = 1,
    is_open: Annotated[
        bool, Option("--open", help="Answer anyone who can reach the address, with no token.")
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A name by which clients call the server; repeatable."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        Option(metavar="ORIGIN", help="A site whose pages may call the server; repeatable."),
    ] = None,
    reading: ReadFlags,
) -> None:
    """Answer OSRM's requests, predictions and isochrones over HTTP."""
    from waylore.serve import run

    mapping.require()
    assert mapping.map is not None
    run(
        mapping.map,
        model or (),
        recent=recent,
        host=host,
        port=port,
        workers=workers,
        jobs=mapping.jobs,
        open=is_open,
        allow_host=allow_host or (),
        allow_origin=allow_origin or (),
        profile=mapping.profile,
        pois=mapping.pois,
        on_ready=lambda url: print(f"Serving at {url}", flush=True),
        **reading.keywords,
    )
