from pydantic import BaseModel, Field

from waylore.language import Request
from waylore.language.schemas import response_format


def test_the_strict_schema_requires_every_key_in_order_and_allows_no_other():
    class Pick(BaseModel):
        default: int = Field(ge=1)

    class Choice(BaseModel):
        title: str = Field(min_length=1)
        properties: list[Pick] | None = None

    form = response_format(Request("", [], Choice))["response_format"]["json_schema"]
    pick = {"default": {"type": "integer", "minimum": 1}}
    picks = {"type": "array", "items": {"$ref": "#/$defs/Pick"}}
    closed = {"type": "object", "additionalProperties": False}
    assert (form["name"], form["strict"]) == ("Choice", True)
    assert form["schema"] == closed | {
        "$defs": {"Pick": closed | {"properties": pick, "required": ["default"]}},
        "properties": {
            "title": {"type": "string"},
            "properties": {"anyOf": [picks, {"type": "null"}]},
        },
        "required": ["title", "properties"],
    }
    assert response_format(Request("", [])) == {}
