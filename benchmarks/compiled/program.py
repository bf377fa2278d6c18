"""Reads the text of a program that XLA has scheduled: its loops, kernels and bytes."""

import dataclasses
import math
import re
from collections.abc import Iterator

_HEAD = re.compile(r"(?P<entry>ENTRY )?%(?P<name>[\w.-]+) \(.*\{$")
_LINE = re.compile(
    r"\s+(?:ROOT )?%(?P<name>[\w.-]+) = (?P<type>.*?) (?P<op>[a-z][\w-]*)\((?P<rest>.*)"
)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+))\[([\d,]*)\]")
_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier")
_Lines = dict[str, re.Match[str]]  # By name.


@dataclasses.dataclass(eq=False)
class Body:
    """What runs in one pass through a loop or the program, without its inner loops."""

    trips: int | None = None  # None if the host must ask after each pass.
    kernels: int = 0
    written: int = 0  # Bytes.
    loops: list["Body"] = dataclasses.field(default_factory=list)

    def walk(self) -> Iterator["Body"]:
        """This and all loops inside it."""
        yield self
        for loop in self.loops:
            yield from loop.walk()


def read(text: str) -> Body:
    """The whole program. Every branch counts as taken."""
    computations: dict[str, _Lines] = {}
    current: _Lines = {}
    for line in text.splitlines():
        if head := _HEAD.match(line):
            current = computations["" if head["entry"] else head["name"]] = {}
        elif found := _LINE.match(line):
            current[found["name"]] = found

    def add(body: Body, name: str) -> Body:
        for line in computations[name].values():
            called = [x for x in re.findall(r"%([\w.-]+)", line["rest"]) if x in computations]
            if line["op"] == "while":
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line["rest"])
                inner = re.findall(r"body=%([\w.-]+)", line["rest"])[0]
                body.loops.append(add(Body(int(trips[1]) if trips else None), inner))
            elif line["op"] in ("call", "conditional"):
                for inner in called:
                    add(body, inner)
            elif line["op"] not in _FREE:
                body.kernels += 1
                body.written += _written(line, computations[name], computations)
        return body

    return add(Body(), "")


def _written(line: re.Match[str], lines: _Lines, computations: dict[str, _Lines]) -> int:
    """An update in place writes only its new values, and a library's workspace is not counted."""
    if line["op"] == "fusion":
        fused = computations[re.findall(r"calls=%([\w.-]+)", line["rest"])[0]]
        return _written(list(fused.values())[-1], fused, computations)
    operands = re.findall(r"%([\w.-]+)", line["rest"].partition(")")[0])
    if line["op"] in ("tuple", "bitcast"):
        return sum(_written(lines[name], lines, computations) for name in operands)
    place = {"scatter": -1, "dynamic-update-slice": 1}.get(line["op"])
    arrays = _ARRAY.findall((line if place is None else lines[operands[place]])["type"])
    arrays = arrays[:1] if line["op"] == "custom-call" else arrays
    return sum(
        int(bits or 8) // 8 * math.prod(int(n) for n in sizes.split(",") if n)
        for _, bits, sizes in arrays
    )
