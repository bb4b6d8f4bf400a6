"""Each chip's way to multiply bytes. In every 32-bit lane, four weights meet four inputs and add to one sum."""

from abc import ABC, abstractmethod

from llvmlite import ir

from transom_kernels.cpu.chip import Chip
from transom_kernels.cpu.panels import Packing
from transom_kernels.cpu.vectors import I8, I16, I32, Code, Value, filled

HIGHEST_INPUT = 127
_HIGHEST_INT16 = 32767


class Dot(ABC):
    """Sums `(weight - centre) * input` over a run of quads. All that it takes and gives are vectors of 32-bit lanes."""

    # An instruction that takes unsigned weights cannot subtract the centre, so its sums start at `-centre * inputs`.
    # This is how many sums it keeps in a lane, each of which needs a start.
    starts_per_lane = 0

    def __init__(self, packing: Packing, centre: int) -> None:
        self.packing = packing
        self.centre = centre

    @property
    def is_exact(self) -> bool:
        """Whether no sum can overflow or saturate."""
        return self.packing.highest - self.centre <= 127

    def operand(self, code: Code, weights: Value) -> Value:
        """Unpacked weights, in the form that `add` takes."""
        if self.starts_per_lane:
            return weights
        return code.viewed(code.each("sub", code.viewed(weights, I8), self.centre), I32)

    @abstractmethod
    def add(self, code: Code, sums: Value, weights: Value, inputs: Value) -> Value: ...

    def total(self, code: Code, sums: Value) -> Value:
        return sums


class VnniDot(Dot):
    """`vpdpbusd`."""

    starts_per_lane = 1
    is_exact = True

    def add(self, code: Code, sums: Value, weights: Value, inputs: Value) -> Value:
        return code.named(f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}", sums.type, sums, weights, inputs)


class NarrowDot(Dot):
    """`pmaddubsw` into 16-bit sums, which are widened once for a run. They may wrap around on the way."""

    starts_per_lane = 2

    @property
    def is_exact(self) -> bool:
        largest_pair = 2 * self.packing.highest * HIGHEST_INPUT
        reach = max(self.centre, self.packing.highest - self.centre)
        return max(largest_pair, self.packing.run // 2 * reach * HIGHEST_INPUT) <= _HIGHEST_INT16

    def add(self, code: Code, sums: Value, weights: Value, inputs: Value) -> Value:
        pairs = _byte_pair_products(code, code.viewed(weights, I8), code.viewed(inputs, I8))
        return code.viewed(code.add(code.viewed(sums, I16), pairs), I32)

    def total(self, code: Code, sums: Value) -> Value:
        return _pair_sums(code, code.viewed(sums, I16))


class SignMovingDot(Dot):
    """`pmaddubsw` for weights of a whole byte. With their signs moved to the inputs, a pair just fits 16 bits."""

    def add(self, code: Code, sums: Value, weights: Value, inputs: Value) -> Value:
        weights = code.viewed(weights, I8)
        inputs = code.viewed(inputs, I8)
        sizes = code.named(f"llvm.abs.v{weights.type.count}i8", weights.type, weights, ir.IntType(1)(0))
        if weights.type.count == 32:
            signed = code.named("llvm.x86.avx2.psign.b", inputs.type, inputs, weights)
        else:
            signed = code.select(code.icmp_signed("<", weights, weights.type(None)), code.neg(inputs), inputs)
        return code.add(sums, _pair_sums(code, _byte_pair_products(code, sizes, signed)))


class ArmDot(Dot):
    """`sdot`."""

    def add(self, code: Code, sums: Value, weights: Value, inputs: Value) -> Value:
        operands = [code.viewed(operand, I8) for operand in (weights, inputs)]
        return code.named("llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, operands[0], operands[1])


class PortableDot(Dot):
    """16-bit multiplies and shifts, which every kind of vector unit has."""

    def add(self, code: Code, sums: Value, weights: Value, inputs: Value) -> Value:
        even_weights, odd_weights = _halves(code, code.viewed(weights, I16))
        even_inputs, odd_inputs = _halves(code, code.viewed(inputs, I16))
        pairs = code.add(code.mul(even_weights, even_inputs), code.mul(odd_weights, odd_inputs))
        low, high = _halves(code, code.viewed(pairs, I32))
        return code.add(sums, code.add(low, high))


def dot_for(packing: Packing, chip: Chip) -> Dot:
    """The fastest that is exact. Codes with offsets may be centred on their middle, which the offsets make up for."""
    centres = [packing.zero, (packing.highest + 1) // 2] if packing.format.offsets else [packing.zero]
    candidates = (kind(packing, centre) for kind in _kinds(chip) for centre in centres)
    return next(dot for dot in candidates if dot.is_exact)


def _kinds(chip: Chip) -> list[type[Dot]]:
    if chip.has("avx512vnni" if chip.byte_lanes == 16 else "avxvnni"):
        return [VnniDot]
    if chip.has("avx2"):
        return [NarrowDot, SignMovingDot]
    return [ArmDot if chip.has("dotprod") else PortableDot]


def _byte_pair_products(code: Code, unsigned: Value, signed: Value) -> Value:
    count = unsigned.type.count
    name = "llvm.x86.avx512.pmaddubs.w.512" if count == 64 else "llvm.x86.avx2.pmadd.ub.sw"
    return code.named(name, ir.VectorType(I16, count // 2), unsigned, signed)


def _pair_sums(code: Code, pairs: Value) -> Value:
    count = pairs.type.count
    name = "llvm.x86.avx512.pmaddw.d.512" if count == 32 else "llvm.x86.avx2.pmadd.wd"
    return code.named(name, ir.VectorType(I32, count // 2), pairs, filled(I16, count, 1))


def _halves(code: Code, vector: Value) -> tuple[Value, Value]:
    """The low and the high half of each lane, with their signs extended."""
    bits = vector.type.element.width // 2
    return code.each("ashr", code.each("shl", vector, bits), bits), code.each("ashr", vector, bits)
