"""JUnit XML for a CI's test view: a test per gate, and a failing one for whatever else fails the run."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from fabench.report.comparison_sections import describe_change
from fabench.report.document import printable
from fabench.verdict import Comparison, Verdict
from fabench.verdict.wording import status_of


class Check(NamedTuple):
    group: str
    name: str
    element: Literal["system-out", "failure", "skipped"]
    message: str


def verdict_checks(verdict: Verdict) -> Iterator[Check]:
    for result in verdict.gates:
        message = "; ".join(filter(None, [result.figure, "close" if result.close else "", result.detail]))
        check = Check(result.workload, result.gate.describe(), "system-out", message)
        if result.outcome != "passed":
            check = check._replace(element="failure" if result.outcome == "failed" else "skipped")
        yield check
    if verdict.obstacles:
        yield Check("run", "is complete", "failure", "; ".join(verdict.obstacles))
    for gap in verdict.gaps:
        yield Check("strict", f"no {gap}", "failure", verdict.headline)
    for record in verdict.faults:
        yield Check(record.case.workload, f"{record.kernel} runs {record.case_id}", "failure", status_of(record))


def comparison_checks(comparison: Comparison) -> Iterator[Check]:
    yield Check("comparison", "no regression", "system-out" if comparison.passed else "failure", comparison.headline)
    for change in comparison.having("regressed"):
        name = f"{change.record.kernel} {change.metric} on {change.record.case_id}"
        yield Check("comparison", name, "failure", describe_change(change))


def render_junit(name: str, checks: Sequence[Check]) -> str:
    elements = [check.element for check in checks]
    counts = {"tests": len(checks), "failures": elements.count("failure"), "errors": 0}
    attributes = {"name": printable(name)} | {key: str(number) for key, number in counts.items()}
    root = Element("testsuites", attributes)
    # Jenkins' schema, junit-10.xsd, has `skipped` on a suite only.
    suite = SubElement(root, "testsuite", attributes, skipped=str(elements.count("skipped")))
    for check in checks:
        test = SubElement(suite, "testcase", classname=printable(f"{name}.{check.group}"), name=printable(check.name))
        message = printable(check.message)
        SubElement(test, check.element, {} if check.element == "system-out" else {"message": message}).text = message
    indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + tostring(root, encoding="unicode") + "\n"
