"""A variant's machine code for NVIDIA, from our store or from Triton.

Triton's own cache would do, but to find an entry there it hashes all of Triton and parses each of the
kernel's functions, and it trusts what it finds.
"""

import contextlib
import hashlib
import json
import time
from typing import Any, NamedTuple

from triton_ops import reporting
from triton_ops._compat.launching import compiler_identity, launch_facts
from triton_ops.runtime import store
from triton_ops.runtime.variant import Variant


class Binary(NamedTuple):
    image: bytes
    name: str
    threads: int
    shared_bytes: int
    pdl: bool
    parameters: int
    """With those that Triton adds after ours, which are all null."""


def _file_name(variant: Variant, target: Any) -> str:
    key = repr((store.source_digest(), compiler_identity(), target, variant.digest()))
    return f"{hashlib.sha256(key.encode()).hexdigest()[:40]}.kernel"


def stored(variant: Variant, target: Any) -> Binary | None:
    if (content := store.read(_file_name(variant, target))) is None:
        return None
    facts, _, image = content.partition(b"\n")
    return Binary(image, *json.loads(facts))


def build(variant: Variant, target: Any) -> Binary:
    start = time.perf_counter()
    try:
        binary = Binary(*launch_facts(variant.compile(target)))
    except Exception as error:
        failure = variant.failure(error)
        raise failure from failure.__cause__
    reporting.count_compile(time.perf_counter() - start)
    with contextlib.suppress(OSError):  # the next process then compiles again
        store.write(_file_name(variant, target), json.dumps(binary[1:]).encode() + b"\n" + binary.image)
    return binary
