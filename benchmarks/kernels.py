"""The time of a step on an H100, calculated from the kernels of its optimised program. Nothing runs.

Each kernel takes the longer of two times: that of its products, and that of reading its operands and writing its
results. Launches, caches, solvers and exchanges between cards are left out.
"""

import math
import re
from typing import NamedTuple

# An H100 reaches about these rates on large arrays.
BYTES_A_SECOND = 3e12
_ONE_PASS = 800e12
_OPERATIONS_A_SECOND = {"bf16_bf16_f32_x3": _ONE_PASS / 3, "bf16_bf16_f32": _ONE_PASS, "tf32_tf32_f32": _ONE_PASS / 2}
_FLOAT32_OPERATIONS_A_SECOND = 54e12

_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?(%\S+) = (.*?) ([\w-]+)\((.*?)\)(?:,|$)(.*)", re.MULTILINE)
_COMPUTATION = re.compile(r"^(ENTRY )?(%\S+) .*\{\n((?:\s.*\n)+?)\}", re.MULTILINE)


class _Instruction(NamedTuple):
    type: str
    kind: str
    operands: list
    attributes: str

    def called(self, attribute):
        return re.search(rf"{attribute}=(%[\w.-]+)", self.attributes)[1]


class Kernel(NamedTuple):
    name: str
    times: float
    """How often it runs in a step."""
    product_seconds: float
    bytes: int

    @property
    def seconds(self):
        return self.times * max(self.product_seconds, self.bytes / BYTES_A_SECOND)


def _arrays(type_):
    """The bytes of an entry and the shape of each array in a type."""
    found = re.findall(r"([a-z]+)(\d*)\[([\d,]*)\]", type_)
    return [(int(bits or 8) // 8, [int(size) for size in shape.split(",") if size]) for _, bits, shape in found]


def _bytes(type_):
    return sum(itemsize * math.prod(shape) for itemsize, shape in _arrays(type_))


def _product_seconds(product, computation):
    """Of a `dot`, or of a call of cuBLAS."""
    itemsize, left_shape = _arrays(computation[product.operands[0]].type)[0]
    contracted = re.search(r"lhs_contracting_dim\w*\W+([\d\",]+)", product.attributes)[1]
    terms = math.prod(left_shape[int(axis)] for axis in re.findall(r"\d+", contracted))
    operations = 2 * terms * math.prod(_arrays(product.type)[0][1])
    for algorithm, rate in _OPERATIONS_A_SECOND.items():
        if algorithm in product.attributes.lower():
            return operations / rate
    if "highest" in product.attributes.lower():
        return operations / _FLOAT32_OPERATIONS_A_SECOND
    return operations / (_ONE_PASS if itemsize == 2 else _OPERATIONS_A_SECOND["tf32_tf32_f32"])


def _bytes_read(name, fused):
    """Of an array in a fusion, which may read only slices of it, or update it in place without reading it."""
    read = 0
    for user_name, user in fused.items():
        if name not in user.operands:
            continue
        is_source = user.operands[0] == name
        if user.kind == "bitcast":
            read += _bytes_read(user_name, fused)
        elif is_source and user.kind in ("slice", "dynamic-slice", "gather"):
            read += _bytes(user.type)
        elif not (is_source and user.kind == "dynamic-update-slice"):
            read += _bytes(fused[name].type)
    return min(read, _bytes(fused[name].type))


def _bytes_written(name, fused):
    """Of a fusion's result, of which an update in place writes only a part."""
    result = fused[name]
    if result.kind in ("tuple", "bitcast"):
        return sum(_bytes_written(operand, fused) for operand in result.operands)
    return _bytes(fused[result.operands[1]].type if result.kind == "dynamic-update-slice" else result.type)


def kernels(text, taken=1):
    """The kernels of a compiled program's text.

    A step enters a loop of unknown length, or the longest branch of a conditional, `taken` times.
    """
    computations = {}
    for is_entry, name, body in _COMPUTATION.findall(text):
        computations["entry" if is_entry else name] = {
            result: _Instruction(type_, kind, re.findall(r"%[\w.-]+", operands), attributes)
            for result, type_, kind, operands, attributes in _INSTRUCTION.findall(body)
        }

    def kernels_in(computation_name, times):
        computation = computations[computation_name]
        for name, step in computation.items():
            if step.kind == "fusion":
                fused = computations[step.called("calls")]
                products = sum(_product_seconds(inner, fused) for inner in fused.values() if inner.kind == "dot")
                read = sum(_bytes_read(key, fused) for key, inner in fused.items() if inner.kind == "parameter")
                yield Kernel(name, times, products, read + _bytes_written(list(fused)[-1], fused))
            elif step.kind in ("custom-call", "copy", "sort"):
                is_product = "lhs_contracting_dimensions" in step.attributes
                read = sum(_bytes(computation[operand].type) for operand in step.operands)
                # The last result of cuBLAS is its workspace.
                written = _bytes(step.type.split(" ")[0] if is_product else step.type)
                yield Kernel(name, times, _product_seconds(step, computation) if is_product else 0, read + written)
            elif step.kind == "while":
                trips = re.search(r'known_trip_count":\{"n":"(\d+)', step.attributes)
                yield from kernels_in(step.called("body"), times * (int(trips[1]) if trips else taken))
            elif step.kind == "conditional":
                branches = [key for key in re.findall(r"%[\w.-]+", step.attributes) if key in computations]
                shortest, *_, longest = sorted(branches, key=lambda key: sum(k.seconds for k in kernels_in(key, 1)))
                yield from kernels_in(longest, times * taken)
                yield from kernels_in(shortest, times * (1 - taken))

    return list(kernels_in("entry", 1))


def estimate(text, taken=1):
    """The seconds of a step, those of its kernels with products, and the bytes that its other kernels move."""
    found = kernels(text, taken)
    return {
        "calculated_s": sum(kernel.seconds for kernel in found),
        "products_s": sum(kernel.seconds for kernel in found if kernel.product_seconds),
        "other_bytes": sum(kernel.times * kernel.bytes for kernel in found if not kernel.product_seconds),
    }
