"""JSON targets: inferring their schema, writing them in its order, and splitting them into fields to compare."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence

from morph_trl.utils.types import Json, JsonDict

_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_MANY_KEYS = 50


def _type(value: Json) -> str:
    return next((name for kind, name in _TYPES.items() if isinstance(value, kind)), "object")


def infer_schema(values: Sequence[Json]) -> JsonDict:
    """A schema that all `values` satisfy. It fixes types and keys, and never the values, since new ones will come."""
    types = sorted({*map(_type, values)})
    types = [name for name in types if not (name == "integer" and "number" in types)]
    if not types:
        return {}
    schema: JsonDict = {"type": types[0] if len(types) == 1 else types}
    if "array" in types:
        schema["items"] = infer_schema([item for value in values if isinstance(value, list) for item in value])
    if objects := [value for value in values if isinstance(value, dict)]:
        cells: dict[str, list[Json]] = {}
        for key, cell in (item for one in objects for item in one.items()):
            cells.setdefault(key, []).append(cell)
        if sum(len(found) == 1 for found in cells.values()) > max(_MANY_KEYS, len(cells) / 2):  # the keys are data
            return schema | {"additionalProperties": infer_schema([cell for found in cells.values() for cell in found])}
        schema["properties"] = {key: infer_schema(found) for key, found in cells.items()}
        schema["required"] = [key for key, found in cells.items() if len(found) == len(objects)]
        schema["additionalProperties"] = False
    return schema


def in_schema_order(value: Json, schema: Json, root: JsonDict) -> Json:
    """`value` with its keys in the order of the schema's `properties`, which is the one that decoding is held to."""
    options = list(_alternatives(schema, root, set()))
    if isinstance(value, list):
        items = {"anyOf": [option["items"] for option in options if "items" in option]}
        return [in_schema_order(item, items, root) for item in value]
    if not isinstance(value, dict):
        return value
    known = [option["properties"] for option in options if isinstance(option.get("properties"), dict)]
    fields: JsonDict = max(known, key=lambda own: len(own.keys() & value.keys()), default={})
    keys = [*(key for key in fields if key in value), *(key for key in value if key not in fields)]
    return {key: in_schema_order(value[key], fields.get(key), root) for key in keys}


def _alternatives(schema: Json, root: JsonDict, seen: set[str]) -> Iterator[JsonDict]:
    """The schema and those that it refers to or combines, as Pydantic writes them."""
    if not isinstance(schema, dict):
        return
    yield schema
    if (reference := str(schema.get("$ref"))).startswith("#") and reference not in seen:
        target: Json = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        yield from _alternatives(target, root, seen | {reference})
    for part in (part for name in ("anyOf", "oneOf", "allOf") for part in schema.get(name, ())):
        yield from _alternatives(part, root, seen)


def normalized(value: Json) -> Json:
    """`value` without what is null or empty, with single spaces, and with its lists sorted. None if nothing is left."""
    if isinstance(value, dict):
        return {key: kept for key in sorted(value) if (kept := normalized(value[key])) is not None} or None
    if isinstance(value, list):
        return sorted((kept for item in value if (kept := normalized(item)) is not None), key=json.dumps) or None
    if isinstance(value, str):
        return " ".join(value.split()) or None
    return int(value) if isinstance(value, float) and value.is_integer() else value


def field_values(value: Json, path: str = "") -> Counter[tuple[str, str]]:
    """Each leaf of a `normalized` value, as its path and its JSON: ("items[].name", '"tea"')."""
    found: Counter[tuple[str, str]] = Counter()
    if isinstance(value, dict):
        for key, item in value.items():
            found.update(field_values(item, f"{path}.{key}" if path else key))
    elif isinstance(value, list):
        for item in value:
            found.update(field_values(item, f"{path}[]"))
    elif value is not None:
        found[path, json.dumps(value)] += 1
    return found
