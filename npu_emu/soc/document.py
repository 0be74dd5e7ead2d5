"""Reading one profile file: safe YAML, within limits."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

from npu_emu.errors import ProfileError

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 100_000

_Base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_Base):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"key {key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# Numbers with a point stay text, or the version 8.10 would become 8.1.
_Loader.add_constructor("tag:yaml.org,2002:float", lambda loader, node: loader.construct_scalar(node))


def _check_limits(data: bytes) -> None:
    """Measure the document with its aliases expanded, before anything is built from it."""
    sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    total = 0
    for event in yaml.parse(data, Loader=_Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, total))
            sizes[event.anchor] = MAX_VALUES  # an alias of a collection that is still open never ends
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            sizes[anchor] = total - start
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
        if total > MAX_VALUES:
            raise ValueError(f"with its aliases expanded it holds more than {MAX_VALUES} values")


def read(path: Path) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        _check_limits(data)
        document = yaml.load(data, Loader=_Loader)
    except OSError as error:
        raise ProfileError(f"{path}: cannot read the profile: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        tab = (
            " (YAML does not allow tabs for indentation)"
            if b"\t" in b"".join(data.splitlines()[line : line + 1])
            else ""
        )
        raise ProfileError(f"{path}, line {line + 1}: not valid YAML: {error.problem}{tab}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ProfileError(f"{path}: cannot load the profile: {error}.") from None
    if not isinstance(document, dict):
        found = "the file is empty" if document is None else f"found a {type(document).__name__}"
        raise ProfileError(f"{path}: a profile is a mapping of keys to values, such as 'extends: NAME', but {found}.")
    return document
