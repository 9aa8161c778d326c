"""Reads YAML whose aliases cannot make a small file into a huge value."""

from typing import Any

import yaml

_MOST_VALUES = 2**18
_LETTERS_A_VALUE = 64


def load(text: bytes) -> Any:
    return yaml.load(text, _CountingLoader)


class _CountingLoader(yaml.SafeLoader):
    """Counts each alias as all that it stands for, before any is expanded or merged."""

    def __init__(self, text: bytes) -> None:
        super().__init__(text)
        self._values = 0
        self._sizes: dict[Any, int] = {}  # of the nodes that are complete

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        before = self._values
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if not is_alias:
            letters = len(node.value) if isinstance(node, yaml.ScalarNode) else 0
            self._values += 1 + letters // _LETTERS_A_VALUE
            self._sizes[node] = self._values - before
        elif node in self._sizes:
            self._values += self._sizes[node]
        else:
            raise ValueError("it has an alias inside its own anchor, so its values never end.")
        if self._values > _MOST_VALUES:
            raise ValueError(
                f"it has over {_MOST_VALUES:,} values once its aliases are expanded (every "
                f"{_LETTERS_A_VALUE} characters of text count as one)."
            )
        return node
