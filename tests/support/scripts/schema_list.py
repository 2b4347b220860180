"""The schemas of all our ops. As a script, writes them to tests/schemas.txt."""

import operator
from pathlib import Path

import torch

from triton_ops.library.register import COMPOSITES, REGISTERED

PATH = Path(__file__).parents[2] / "schemas.txt"

OVERLOADS = [overload for function in REGISTERED.values() for overload in function.overloads]


def text():
    composites = (operator.attrgetter(name)(torch.ops) for name in COMPOSITES)
    handles = [*(overload.handle for overload in OVERLOADS), *composites]
    return "".join(sorted(str(each._schema).removeprefix("triton_ops::") + "\n" for each in handles))


if __name__ == "__main__":
    PATH.write_text(text())
