import os
import subprocess
import sys
from dataclasses import dataclass

from waylore._core.options import option, option_fields
from waylore.serve.schemas import request_model
from waylore.tasks import TaskOptions, all_tasks


def test_each_tasks_schema_has_its_options():
    for task in all_tasks():
        schema = request_model(task.name, task.options).model_json_schema()["properties"]
        del schema["trips"]
        assert {name: (one["default"], one["description"]) for name, one in schema.items()} == {
            name: (one.default, one.metadata["help"])
            for name, one in option_fields(task.options).items()
        }


def test_an_option_of_free_text_is_not_offered():
    @dataclass(frozen=True)
    class Options(TaskOptions):
        lookup: str = option("table.csv", "A file.")
        count: int = option(1, "A number.", minimum=1)

    assert set(request_model("own", Options).model_fields) == {"trips", "count"}


def test_every_example_has_an_answer(server):
    asked = 0
    for path, methods in server.get("/openapi.json").json()["paths"].items():
        if "post" in methods:
            content = methods["post"]["requestBody"]["content"]["application/json"]
            for example in content["examples"].values():
                rows = server.post(path, json=example["value"]).json()["answers"]
                assert rows[0]["status"] == "ok" or "similar" in path  # it has no others to search
                asked += 1
        else:
            query = {one["name"]: one["example"] for one in methods["get"].get("parameters", ())}
            path = path.format(coordinates=query.pop("coordinates", None))
            query = {name: one[0] if name == "minutes" else one for name, one in query.items()}
            assert server.get(path, params=query).status_code == 200, path
    assert asked == 6


def test_schemathesis_finds_no_server_error(server, tmp_path):
    checks = "not_a_server_error,response_schema_conformance,status_code_conformance"
    words = f"run {server.url}/openapi.json --url {server.url} --checks {checks} --seed 0"
    words += " --phases examples,fuzzing --max-examples 10 --suppress-health-check all"
    done = subprocess.run(
        [sys.executable, "-m", "schemathesis.cli", *words.split()],
        cwd=tmp_path,
        env=os.environ | {"no_proxy": "127.0.0.1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Tested: 10" in done.stdout
    assert "failed." not in server.log


def test_the_page_asks_only_its_own_server(server, browser):
    page, urls, errors = browser.new_page(), [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.goto(f"{server.url}/docs")
    page.get_by_text("The rows of the travel-time model").click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    assert '"seconds_p90"' in page.locator(".live-responses-table").inner_text()
    assert [url for url in urls if not url.startswith((f"{server.url}/", "data:"))] == []
    assert errors == []
