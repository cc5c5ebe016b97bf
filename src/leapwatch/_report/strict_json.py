"""Results as JSON that any parser takes."""

import functools
import json
import math
from collections.abc import Mapping


def strict_json(document: Mapping[str, object]) -> str:
    """What JSON cannot hold, such as an infinity or a function, becomes ``null``."""
    return json.dumps(_plain(document), indent=2, allow_nan=False)


def _plain(node: object) -> object:
    if hasattr(node, "tolist"):
        node = node.tolist()
    if isinstance(node, functools.partial):
        node = {"function": getattr(node.func, "__name__", None), **node.keywords}
    if isinstance(node, Mapping):
        if all(isinstance(key, str) for key in node):
            return {key: _plain(value) for key, value in node.items()}
        node = list(node.items())
    if isinstance(node, list | tuple):
        return [_plain(value) for value in node]
    if isinstance(node, float):
        return node if math.isfinite(node) else None
    return node if isinstance(node, str | int) else None
