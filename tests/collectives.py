"""Reads a compiled program for collectives that could overtake each other.

XLA for CPUs orders collectives by when they start, and a loop or branch starts long before those inside it do.
JAX 0.10 gives them all one channel, so two that change places on one device exchange the wrong buffers.
"""

import functools
import re

_COLLECTIVE = re.compile(r" (all-reduce|reduce-scatter|all-gather|collective-permute|all-to-all)\(")


def races(compiled):
    """The pairs of a loop or branch that holds collectives, and another holder that is neither before nor after it."""
    computations = {
        name: dict(re.findall(r"^\s+(?:ROOT )?(%\S+) = (.*)", body, re.MULTILINE))
        for name, body in re.findall(r"^(?:ENTRY )?(%\S+) .*\{\n((?:\s.*\n)+?)\}", compiled.as_text(), re.MULTILINE)
    }

    def names(line):
        return re.findall(r"%[\w.-]+", line)

    @functools.cache
    def holds(line):
        called = (computations[name] for name in names(line) if name in computations)
        return bool(_COLLECTIVE.search(line)) or any(holds(inner) for lines in called for inner in lines.values())

    found = []
    for lines in computations.values():
        before = {}
        for name, line in lines.items():
            before[name] = set().union(*({used} | before[used] for used in names(line) if used in before))
        holders = [name for name, line in lines.items() if holds(line)]
        for loop in (name for name in holders if not _COLLECTIVE.search(lines[name])):
            found += [(loop, x) for x in holders if x != loop and x not in before[loop] and loop not in before[x]]
    return found
