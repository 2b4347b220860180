"""Printed tables, whose columns are as wide as what they hold."""

from collections.abc import Iterable, Sequence

Cells = Sequence[object]


class Columns:
    def __init__(self, alignment: str, rows: Iterable[Cells]) -> None:
        """`alignment` has "<" or ">" for each column. The `rows` only give the widths."""
        widths = (max(len(str(cell)) for cell in column) for column in zip(*rows))
        self._formats = [f"{side}{width}" for side, width in zip(alignment, widths)]

    def line(self, cells: Cells) -> str:
        return "  ".join(format(str(cell), each) for cell, each in zip(cells, self._formats)).rstrip()


def table(alignment: str, rows: Sequence[Cells]) -> list[str]:
    return list(map(Columns(alignment, rows).line, rows))
