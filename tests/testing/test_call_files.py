"""Files of recorded calls: as people save them, broken, and shrunk."""

import json
import math
import random
from dataclasses import replace

import pytest
import torch
from helpers import ROOT

from triton_ops import dtypes, iterator, overlap
from triton_ops.testing import CallFileError, View, random_shape, random_view
from triton_ops.testing.recorded import files
from triton_ops.testing.recorded.calls import specs_in
from triton_ops.testing.recorded.replay import Refused, load
from triton_ops.testing.recorded.shrinking import with_shape

MODELS = ROOT / "perf/model_signatures.jsonl"
X = {"shape": [4, 6], "stride": [1, 4], "offset": 0, "dtype": "float32"}


def line(op="aten.neg.default", args=(X,), **fields):
    return json.dumps({"op": op, "args": args, **fields})


def loaded(tmp_path, content):
    (path := tmp_path / "calls.jsonl").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return load(path)


SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-be"),
    "blank lines": lambda text: "\n" + text.replace("\n", " \n\t\n"),
    "no last newline": str.rstrip,
    "joined": lambda text: text.replace("\n", "\n\ufeff"),
    "torch's names": lambda text: (
        text.replace('"float32', '"torch.float32')
        .replace('"contiguous_format', '"torch.contiguous_format')
        .replace('"aten.', '"torch.ops.aten.')
    ),
    "other spellings": lambda text: (
        text.replace('"-inf"', "-Infinity").replace('"aten.', '"aten::').replace('.default"', '"')
    ),
    "a version and a note": lambda text: text.replace('{"source"', '{"version": 1, "note": "mine", "source"'),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them(tmp_path, save):
    def meaning(replays):
        return [(x.call.op, x.call.source, x.call.count, x.named, x.not_covered) for x in replays]

    assert meaning(loaded(tmp_path, save(MODELS.read_text()))) == meaning(load(MODELS))


BROKEN = [
    (line()[:-9], "not JSON: .* at column"),
    ("{'op': 1}", "not JSON"),
    ("[1]", "one JSON object"),
    ("[" * 100_000, "nested"),
    (line(args=[[[[[[[[[[[1]]]]]]]]]]]), "nested"),
    ('{"args": []}', '"op" is missing'),
    (line(op=3), '"op" must be a string'),
    (line(args={}), '"args" must be a list'),
    (line(kwarg={}), 'did you mean "kwargs"'),
    ('{"op": "a", "op": "b"}', "appears twice"),
    (line(version=2), "version 2 is newer"),
    (line(version="1"), '"version" must be a whole number'),
    (line(count=0), '"count" must be a whole number from 1'),
    (line(args=[X | {"shape": [4, -1]}]), 'each of "shape" must be'),
    (line(args=[X | {"stride": [1]}]), '"shape" has 2 dims, but "stride" has 1'),
    (line(args=[X | {"offset": 0.5}]), '"offset" must be'),
    (line(args=[X | {"strides": [1, 4]}]), "but no 'strides'"),
    (line(args=[{"shape": [1]}]), 'lacks "dtype"'),
    (line(args=[X | {"dtype": 32}]), "expected the name of a dtype, not 32"),
    (line(args=[X | {"shape": [2**40, 2**40]}]), "too large"),
    (line(args=[{"shape": [1] * 65, "dtype": "bool"}]), "at most 64"),
    (line(args=[]), "needs the argument 'self'"),
    (line(args=[X, 1]), "takes 1 positional"),
    (line(kwargs={"alpha": 1}), "has no argument 'alpha'"),
    (line("aten.mul.Tensor", [X, "__import__('os').abort()"]), "argument 'other' .*: expected Tensor"),
    (line("aten.mul.Tensor", [X, 10**30]), "does not fit 64 bits"),
    (line("aten.flip.default", [X, [0] * 200]), "limit of 128"),
    (line("aten.cumsum.default", [X, 1.5]), "expected int, not 1.5"),
]


@pytest.mark.parametrize(("text", "cause"), BROKEN, ids=range(len(BROKEN)))
def test_a_broken_line_gives_its_number_and_cause(tmp_path, text, cause):
    with pytest.raises(CallFileError, match=f"calls.jsonl, line 3: .*{cause}"):
        loaded(tmp_path, f"{line()}\n\n{text}\n{line()}")


def test_limits(tmp_path):
    with pytest.raises(CallFileError, match="limit of 50,000 calls"):
        loaded(tmp_path, "{}\n" * (files.MOST_CALLS + 1))
    with pytest.raises(CallFileError, match="limit of 32 MB"):
        loaded(tmp_path, b" " * (files.MOST_BYTES + 1))
    with pytest.raises(CallFileError, match=r"line 10: .*\nstopped reading there$"):
        loaded(tmp_path, "x\n" * 1000)


def test_names_are_only_looked_up(tmp_path):
    names = ["aten.from_file.default", "this.s.default", "load_library.x.y", "aten.__class__.mro"]
    *others, mistaken = loaded(tmp_path, "\n".join(line(name, ["calls.jsonl"]) for name in names))
    assert [replay.not_covered for replay in others] == ["no such op in triton_ops"] * 3
    with pytest.raises(Refused, match="has no op"):
        mistaken.fitted(None)
    assert "this" not in vars(torch.ops)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (line(args=[X | {"dtype": "complex64"}]), "dtype complex64"),
        (line("aten.topk.default", [{"shape": [5000], "dtype": "float32"}, 2000]), "k over 1024"),
        (
            line("aten.copy_.default", [X | {"device": "cuda"}, X | {"device": "cpu"}]),
            "a transfer between devices",
        ),
        (line("aten.fill_.Scalar", [X | {"stride": [0, 1]}, 1]), "it writes a tensor that overlaps itself"),
        (line("aten._to_copy.default", [1.0], kwargs={"device": "cpu"}), None),
        (line("triton_ops._unpack.default", [X, X]), "it is checked in its op's gradient"),
    ],
)
def test_calls_that_no_kernel_covers(tmp_path, text, why):
    assert loaded(tmp_path, text)[0].not_covered == why


@pytest.mark.parametrize(
    ("op", "nearest"),
    [
        ("aten.ad.Tensor", "aten.add.Tensor"),
        ("aten.add.tensor", "aten.add.Tensor"),
        ("aten.add", "aten.add.Tensor"),
        ("aten.add.int", "aten.add.Tensor"),  # TorchScript's
        ("aten.add.Tensor.default", "aten.add.Tensor"),
        ("aten.Add.Tensor", "aten.add.Tensor"),
        ("ATen.add.Tensor", "aten.add.Tensor"),
        ("atn.add.Tensor", "aten.add.Tensor"),
        ("aetn.add.Tensor", "aten.add.Tensor"),
        ("atem.add.Tensor", "aten.add.Tensor"),
        ("triton_op.add.Tensor", "triton_ops.add.Tensor"),
        ("tritonops.add.Tensor", "triton_ops.add.Tensor"),
        ("torch.add", "aten.add.Tensor"),
        ("add.Tensor", "aten.add.Tensor"),
        ("add", "aten.add.Tensor"),
        ("aten.mm.Tensor", "aten.mm.default"),
        ("aten.veiw.default", "aten.view.default"),
        ("prims.ad.default", "prims.add.default"),
        ("triton_ops.mull.Tensor", "triton_ops.mul.Tensor"),
    ],
)
def test_an_op_that_cannot_exist_is_refused(tmp_path, op, nearest):
    (replay,) = loaded(tmp_path, line(op, [X, X]))
    assert not replay.not_covered and not replay.not_timed
    with pytest.raises(Refused, match=f"has no op .*; the nearest is {nearest}$"):
        replay.fitted(None)


@pytest.mark.parametrize(
    "op",
    [
        "mine.swish.default",
        "prim.device.default",
        "attn.softmax",
        "triton_ops_custom.swish",
        "my_triton_ops.add.Tensor",
    ],
)
def test_an_op_that_a_user_may_define_is_not_covered(tmp_path, op):
    assert loaded(tmp_path, line(op))[0].not_covered == "no such op in triton_ops"


@pytest.mark.parametrize(
    ("text", "what"),
    [
        (line(args=[X | {"dtype": "float6_e3m2"}]), "dtype 'float6_e3m2'"),
        (line(args=[X | {"dtype": "manual_seed"}]), "dtype 'manual_seed'"),
        (line("aten.cat.default", [[X, X | {"dtype": "torch.int3x"}]]), "dtype 'torch.int3x'"),
        (line(args=[X | {"device": "abacus"}]), "device 'abacus'"),
        (line("aten._to_copy.default", kwargs={"dtype": "float6"}), "dtype 'float6'"),
        (line("aten._to_copy.default", kwargs={"layout": "tiled"}), "layout 'tiled'"),
        (line("aten._to_copy.default", kwargs={"device": "abacus"}), "device 'abacus'"),
        (line("aten.clone.default", kwargs={"memory_format": "blocked"}), "memory format 'blocked'"),
    ],
)
def test_a_name_of_a_later_torch_spoils_only_its_call(tmp_path, text, what):
    unknown, other = loaded(tmp_path, f"{text}\n{line()}")
    assert unknown.not_covered == f"it takes the {what}, unknown to this torch" and not other.not_covered


@pytest.mark.filterwarnings("ignore:.*support is experimental")
def test_the_dtypes_that_we_lack_are_not_covered(tmp_path):
    for dtype in {x for x in vars(torch).values() if isinstance(x, torch.dtype)} - set(dtypes.SUPPORTED):
        texts = line(args=[X | {"dtype": str(dtype)}]), line("aten._to_copy", kwargs={"dtype": str(dtype)})
        assert all(replay.not_covered for replay in loaded(tmp_path, "\n".join(texts))), dtype


@pytest.mark.parametrize("cpu", ["cpu", "torch.cpu", "cpu:0"])
def test_a_device_counts_by_its_type(tmp_path, cpu):
    (replay,) = loaded(tmp_path, line("aten.copy_.default", [X | {"device": "cuda:1"}, X | {"device": cpu}]))
    assert replay.not_covered == "a transfer between devices"


def pattern(view):
    """What shrinking must keep."""
    layout = iterator.Layout(*view[:2])
    moving = [dim for dim, size in enumerate(view.shape) if size > 1]
    order = sorted(moving, key=view.strides.__getitem__)
    merged = len(iterator.iterate(view.shape, (layout,)))
    flags = layout.is_contiguous, layout.is_dense, overlap.may_overlap_itself(layout)
    return (
        order,
        [view.strides[dim] for dim in order if view.strides[dim] < 2],
        merged,
        flags,
        view.offset % 16,
    )


def test_the_models_calls_shrink_and_keep_their_patterns():
    for replay in (each for each in load(MODELS) if not each.not_covered):
        for old, new in zip(specs_in(replay.named), specs_in(replay.fitted(10_000)), strict=True):
            assert pattern(new.view) == pattern(old.view), replay.call
            assert new.numel <= 10_000 and replace(new, view=old.view) == old


def test_any_layout_keeps_its_pattern():
    rng = random.Random(0)
    windows, steps = View((50, 20), (3, 1), 5), View((40, 31), (61, 2))
    for view in [windows, steps, *(random_view(rng, random_shape(rng, most=10**7)) for _ in range(500))]:
        shape = tuple(size if size < 6 else rng.choice([4, 5]) for size in view.shape)
        assert pattern(with_shape(view, shape)) == pattern(view), view


def dense(*shape, dtype="float32"):
    return {"shape": shape, "dtype": dtype}


WITH_SIZES = [
    line("aten.topk.default", [dense(64, 50_000), 1000]),
    line("aten.constant_pad_nd.default", [dense(300, 1000), [-400, -400, 5000, 3]]),
    line("aten.im2col.default", [dense(32, 64, 56, 56), [7, 7], [2, 2], [0, 0], [1, 1]]),
    line("aten.col2im.default", [dense(32, 576, 3136), [56, 56], [3, 3], [1, 1], [1, 1], [1, 1]]),
    line("aten.gather.default", [dense(200, 1000), 1, dense(197, 3000, dtype="int64")]),
    line("aten.cat.out", [[dense(500, 100), dense(500, 28)], 1], kwargs={"out": dense(500, 128)}),
    line("aten.cat.out", [[dense(400, 400)] * 2], kwargs={"out": dense(0, 0)}),
    line("aten.mul.Tensor", [dense(3000, 1), dense(3000)]),
]


@pytest.mark.parametrize("text", WITH_SIZES, ids=lambda text: json.loads(text)["op"])
def test_sizes_in_other_arguments_shrink_along(tmp_path, text):
    (replay,) = loaded(tmp_path, text)
    named = replay.fitted(5000)
    results = replay.for_timing(named)[1]()
    assert 100 < math.prod((results[0] if isinstance(results, tuple) else results).shape) <= 120_000
    replay.check(named, 0, thorough=False)
