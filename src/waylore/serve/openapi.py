"""The OpenAPI document, and Swagger UI from its package, so that the page needs no network."""

from importlib.metadata import distribution, version
from pathlib import Path
from typing import Any

from pydantic.json_schema import models_json_schema
from starlette.responses import HTMLResponse, Response

from waylore.serve import schemas
from waylore.serve.catalog import Snapshot
from waylore.serve.examples import DEPARTURE, example_bodies, example_line

FILES = {
    "swagger-ui-bundle.js": "text/javascript",
    "swagger-ui.css": "text/css",
    "start.js": "text/javascript",
}

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Waylore API</title>
<link rel="icon" href="data:,">
<link rel="stylesheet" href="docs/swagger-ui.css">
<div id="api"></div>
<script src="docs/swagger-ui-bundle.js"></script>
<script src="docs/start.js"></script>
</html>
"""
_START = 'SwaggerUIBundle({url: "openapi.json", dom_id: "#api", validatorUrl: null});'
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; "
    "style-src 'self' 'unsafe-inline'; frame-ancestors 'none'",
    "referrer-policy": "no-referrer",
}
_SCHEMA = "#/components/schemas/{model}"
_OSRM_SUMMARIES = {
    "route": "The fastest route through the points, with its time and range",
    "table": "The time between each pair of points",
    "match": "The roads that a GPS trace followed",
    "nearest": "The nearest road to a point",
}


def docs_page() -> Response:
    """The page at `/docs`."""
    return HTMLResponse(_PAGE, headers=_PAGE_HEADERS)


def docs_file(name: str) -> Response:
    """One of `FILES`."""
    path = Path(str(distribution("swagger-ui-py").locate_file(f"swagger_ui/static/{name}")))
    return Response(_START if name == "start.js" else path.read_bytes(), media_type=FILES[name])


def document(snapshot: Snapshot, has_token: bool) -> dict[str, Any]:
    """OpenAPI 3.1, with a path for each loaded model and examples on this map."""
    requests = {
        task: schemas.request_model(task, served.model.task.options)
        for task, served in snapshot.models.items()
    }
    replies = (schemas.PredictReply, schemas.IsochroneReply, schemas.HealthReply, schemas.Refusal)
    models: list[Any] = [*requests.values(), *replies]
    _, definitions = models_json_schema(
        [(model, "validation") for model in models], ref_template=_SCHEMA
    )
    line = example_line(snapshot.planner)
    paths: dict[str, Any] = {}
    for task, bodies in example_bodies(snapshot, line).items():
        examples = {title: {"value": body} for title, body in bodies.items()}
        body = {"required": True, "content": _json(requests[task], examples=examples)}
        summary = f"The rows of the {task} model for these trips"
        operation = _operation(f"predict-{task}", summary, schemas.PredictReply, requestBody=body)
        paths[f"/v1/predict/{task}"] = {"post": operation}
    query = _query_parameters(lon=line[0, 0], lat=line[0, 1], departure=DEPARTURE)
    summary = "The areas within reach of a point, as GeoJSON"
    paths["/v1/isochrones"] = {
        "get": _operation("isochrones", summary, schemas.IsochroneReply, parameters=query)
    }
    points = [f"{lon},{lat}" for lon, lat in line.tolist()]
    for name, some in (
        ("route", [points[0], points[-1]]),
        ("table", points[::5]),
        ("match", points),
        ("nearest", points[:1]),
    ):
        paths[f"/{name}/v1/driving/{{coordinates}}"] = {"get": _osrm(name, some, query[-1])}
    paths["/health"] = {"get": _operation("health", "The models in use", schemas.HealthReply)}
    paths["/metrics"] = {"get": _operation("metrics", "Metrics for Prometheus", None)}
    paths["/metrics"]["get"]["responses"]["200"]["content"] = {"text/plain": {}}
    components, security = {"schemas": definitions["$defs"]}, {}
    if has_token:
        components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        security = {"security": [{"token": list[str]()}]}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Waylore", "version": version("waylore")},
        "servers": [{"url": "./"}],  # so that it works under a proxy's prefix
        "paths": paths,
        "components": components,
        **security,
    }


def _operation(name: str, summary: str, reply: type | None, **more: Any) -> dict[str, Any]:
    refusal = _json(schemas.Refusal)
    responses = {
        "200": {"description": "The answer.", "content": _json(reply)},
        "4XX": {"description": "The request is refused; the message says why.", "content": refusal},
        "503": {"description": "The server is busy. Try again.", "content": refusal},
    }
    return {"operationId": name, "summary": summary, "tags": ["Waylore"], **more} | {
        "responses": responses
    }


def _json(model: type | None, **more: Any) -> dict[str, Any]:
    schema = {"type": "object"} if model is None else {"$ref": _SCHEMA.format(model=model.__name__)}
    return {"application/json": {"schema": schema, **more}}


def _query_parameters(**examples: object) -> list[dict[str, Any]]:
    schema = schemas.IsochroneQuery.model_json_schema()
    return [
        {
            "name": name,
            "in": "query",
            "required": name in schema["required"],
            "description": own.pop("description"),
            "explode": False,
            "schema": own,
            "example": examples.get(name, own.get("default")),
        }
        for name, own in schema["properties"].items()
    ]


def _osrm(name: str, points: list[str], departure: dict[str, Any]) -> dict[str, Any]:
    coordinates = {
        "name": "coordinates",
        "in": "path",
        "required": True,
        "description": "longitude,latitude;longitude,latitude;... or polyline(...)",
        "schema": {"type": "string"},
        "example": ";".join(points),
    }
    return _operation(
        name,
        _OSRM_SUMMARIES[name],
        None,
        tags=["OSRM"],
        description="It also takes the options of OSRM's HTTP API, and replies as OSRM does.",
        parameters=[coordinates] if name == "nearest" else [coordinates, departure],
    )
