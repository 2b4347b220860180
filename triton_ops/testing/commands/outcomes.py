"""What became of each call in a run of `check`, as JSON and as JUnit XML."""

import collections
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal
from xml.etree import ElementTree

from triton_ops.testing.recorded.calls import Call, printable

Status = Literal["passed", "failed", "refused", "not covered"]
STATUSES: tuple[Status, ...] = ("passed", "failed", "refused", "not covered")
REPORT_VERSION = 1
_JUNIT_TAGS = {"failed": "failure", "refused": "error", "not covered": "skipped"}


@dataclass
class Outcome:
    call: Call
    status: Status
    message: str = ""
    reproduce: str = ""
    shrunk_to: str = ""
    paths: Sequence[str] = ()
    gradients: bool = False
    seconds: float = 0


def totals(outcomes: Sequence[Outcome]) -> dict[Status, int]:
    counts = collections.Counter(outcome.status for outcome in outcomes)
    return {status: counts[status] for status in STATUSES}


def is_success(outcomes: Sequence[Outcome]) -> bool:
    counts = totals(outcomes)
    return counts["passed"] > 0 and not counts["failed"] and not counts["refused"]


def identity(call: Call) -> dict[str, Any]:
    return {"line": call.line, "source": call.source, "op": call.op, "count": call.count, "call": str(call)}


def as_json(outcomes: Sequence[Outcome], setting: Mapping[str, Any]) -> str:
    calls = [identity(each.call) | {k: v for k, v in vars(each).items() if k != "call"} for each in outcomes]
    summary = {status.replace(" ", "_"): count for status, count in totals(outcomes).items()}
    report = {"version": REPORT_VERSION, "ok": is_success(outcomes), "summary": summary, **setting}
    return json.dumps(report | {"calls": calls}, indent=1) + "\n"


def as_junit(outcomes: Sequence[Outcome], setting: Mapping[str, Any]) -> str:
    if not is_success(outcomes) and not any(each.status in ("failed", "refused") for each in outcomes):
        outcomes = [*outcomes, Outcome(Call("anything", ()), "refused", "nothing was checked")]
    counts = totals(outcomes)
    figures = {"tests": len(outcomes), "failures": counts["failed"], "errors": counts["refused"]}
    figures["skipped"] = counts["not covered"]
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", {name: str(n) for name, n in figures.items()})
    suite.attrib.update(name="triton_ops", time=f"{sum(each.seconds for each in outcomes):.3f}")
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in setting.items():
        ElementTree.SubElement(properties, "property", name=name, value=printable(str(value)))
    for outcome in outcomes:
        call = outcome.call
        names = {"classname": printable(call.source, 200) or "calls", "name": f"line {call.line}: {call}"}
        case = ElementTree.SubElement(suite, "testcase", names, time=f"{outcome.seconds:.3f}")
        if tag := _JUNIT_TAGS.get(outcome.status):
            detail = ElementTree.SubElement(case, tag, message=outcome.message)
            detail.text = "\n".join(filter(None, [outcome.message, outcome.reproduce]))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"
