"""Replays Triton's elementwise builtins in the interpreter, which spends most of its time choosing their instructions.

The choice depends only on the arguments' types and constants. So the first call of each kind runs Triton's own checks, and
later calls run just the instructions that it chose. Triton's interpreter still computes every value.
"""

import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder, interpreter_semantic

REFLECTED = "add sub mul truediv floordiv mod and or xor lshift rshift".split()
BINARY = [*REFLECTED, *(f"r{name}" for name in REFLECTED), *"lt le gt ge eq ne".split()]
BROADCASTS = {"create_splat", "create_broadcast", "create_expand_dims"}


def _format(handle):
    return handle.dtype.name, handle.data.dtype


def _kind(x):
    if (kind := type(x)) is tl.tensor:
        handle = x.handle
        return x.type.name, handle.dtype.name, handle.data.dtype
    return x if kind is int else (kind, repr(x))  # 0.0 equals -0.0, and NaN equals nothing


def _with_own_handle(x):
    """Or a recording of `x * x` could not tell its operands apart."""
    return tl.tensor(TensorHandle(x.handle.data, x.handle.dtype), x.type) if type(x) is tl.tensor else x


class _Recorder:
    """Stands in for the builder. It keeps each value in a slot, and notes the slots that each instruction reads."""

    def __init__(self, operands):
        self.values, self.steps = list(operands), []
        self.slots = {id(handle): slot for slot, handle in enumerate(operands)}
        self.alive = []  # so that no id is used twice

    def slot_of(self, value):
        if id(value) not in self.slots:
            self.slots[id(value)] = len(self.values)
            self.values.append(value)
        return self.slots[id(value)]

    def __getattr__(self, name):
        instruction = getattr(interpreter_builder, name)

        def run(*args):
            result = instruction(*args)
            self.alive.append(result)
            source = next(each for each in args if isinstance(each, TensorHandle))
            if name in BROADCASTS and _format(source) == _format(result):
                self.slots[id(result)] = self.slot_of(source)  # NumPy broadcasts by itself
            else:
                self.steps.append((instruction, list(map(self.slot_of, args)), self.slot_of(result)))
            return result

        return run if name.startswith("create_") else instruction


def _record(builtin, given, keywords):
    """A function from the handles of such a call's tensors to its result."""
    given, count = list(map(_with_own_handle, given)), len(given) - len(keywords)
    operands = [x.handle for x in given if type(x) is tl.tensor]
    kwargs = dict(zip(keywords, given[count:], strict=True))
    interpreter_semantic.builder = recorder = _Recorder(operands)
    try:
        first = builtin(*given[:count], **kwargs, _semantic=interpreter_semantic)
    finally:
        interpreter_semantic.builder = interpreter_builder
    last, steps, kind = recorder.slot_of(first.handle), recorder.steps, first.type
    for *_, slot in steps:
        recorder.values[slot] = None
    constants = recorder.values[len(operands) :]

    template = vars(tl.tensor(None, kind))

    def replay(handles):
        values = handles + constants
        for instruction, reads, slot in steps:
            values[slot] = instruction(*map(values.__getitem__, reads))
        result = object.__new__(tl.tensor)
        result.__dict__ = {**template, "handle": values[last]}
        return result

    return replay


def _replay(owner, name):
    builtin, recordings = getattr(owner, name), {}

    def replayed(*args, _semantic=None, **kwargs):
        # In the interpreter, a constexpr may hold a tensor.
        given = [x.value if type(x) is tl.constexpr else x for x in (*args, *kwargs.values())]
        key = (*kwargs, *map(_kind, given))
        if (recording := recordings.get(key)) is None:
            recording = recordings[key] = _record(builtin, given, kwargs)
        return recording([x.handle for x in given if type(x) is tl.tensor])

    def operator(x, y, _semantic=None):
        """The same for nine calls in ten, with no lists."""
        y = y.value if type(y) is tl.constexpr else y
        if (recording := recordings.get((_kind(x), _kind(y)))) is None:
            return replayed(x, y)
        return recording([x.handle, y.handle] if type(y) is tl.tensor else [x.handle])

    setattr(owner, name, operator if name.strip("_") in BINARY else replayed)


def install():
    for name in ("to", *(f"__{operator}__" for operator in (*BINARY, "neg", "invert"))):
        _replay(tl.tensor, name)
    for name in ("where", "minimum", "maximum", "abs", "umulhi"):
        _replay(tl, name)
