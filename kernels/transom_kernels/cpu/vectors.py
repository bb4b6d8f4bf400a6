"""Builds machine code from LLVM's vector instructions. numba's own vectoriser cannot hold a tile."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import cgutils

from transom_kernels.cpu.chip import Chip

Value: TypeAlias = Any

I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()
CACHE_LINE = 64

_engines: list[Any] = []  # each owns its code


def filled(element: Any, lanes: int, constant: float) -> Value:
    return ir.VectorType(element, lanes)([constant] * lanes)


def like(vector: Value, element: Any) -> Any:
    """The type of a vector with as many lanes."""
    return ir.VectorType(element, vector.type.count)


def _index(number: Value | int) -> Value:
    return I64(number) if isinstance(number, int) else number


class Code(ir.IRBuilder):  # type: ignore[misc]
    """A function being written for a chip. Addresses are byte pointers, and Python numbers stand for constants."""

    def __init__(self, block: Any, chip: Chip) -> None:
        super().__init__(block)
        self.chip = chip

    def past(self, address: Value, index: Value | int, size: Value | int = 1) -> Value:
        return self.gep(address, [self.mul(_index(index), _index(size))])

    def read(self, address: Value, element: Any, lanes: int = 0) -> Value:
        kind = ir.VectorType(element, lanes) if lanes else element
        return self.load(self.bitcast(address, kind.as_pointer()), align=1)

    def write(self, address: Value, value: Value) -> None:
        self.store(value, self.bitcast(address, value.type.as_pointer()), align=1)

    def variable(self, value: Value) -> Value:
        return cgutils.alloca_once_value(self, value)

    def scratch(self, nbytes: int) -> Value:
        """The address of uninitialised bytes on the stack."""
        with self.goto_entry_block():
            space = self.alloca(I8, nbytes)
        space.align = CACHE_LINE
        return space

    @contextlib.contextmanager
    def loop(self, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """Gives the index. The body runs at least once."""
        index = self.variable(I64(0))
        body = self.append_basic_block()
        self.branch(body)
        self.position_at_end(body)
        yield self.load(index)
        self.store(self.add(self.load(index), _index(step)), index)
        after = self.append_basic_block()
        self.cbranch(self.icmp_signed("<", self.load(index), _index(stop)), body, after)
        self.position_at_end(after)

    def least(self, left: Value, right: Value) -> Value:
        return self.named("llvm.smin.i64", I64, left, right)

    def lanes(self, vector: Value, chosen: Sequence[int]) -> Value:
        return self.shuffle_vector(vector, vector, ir.VectorType(I32, len(chosen))(list(chosen)))

    def splat(self, value: Value, lanes: int) -> Value:
        return self.lanes(self.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0)), [0] * lanes)

    def viewed(self, vector: Value, element: Any) -> Value:
        """A vector of integers, as integers of another width."""
        bits = vector.type.count * vector.type.element.width
        return self.bitcast(vector, ir.VectorType(element, bits // element.width))

    def each(self, operation: str, vector: Value, constant: float) -> Value:
        return getattr(self, operation)(vector, filled(vector.type.element, vector.type.count, constant))

    def reduced(self, operation: str, integers: Value) -> Value:
        kind = integers.type
        return self.named(f"llvm.vector.reduce.{operation}.v{kind.count}{kind.element}", kind.element, integers)

    def named(self, name: str, result: Any, *args: Value) -> Value:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        return self.call(cgutils.get_or_insert_function(self.module, signature, name), args)

    def multiply_add(self, left: Value, right: Value, addend: Value) -> Value:
        return self.named(f"llvm.fmuladd.v{left.type.count}f32", left.type, left, right, addend)

    def prefetch(self, address: Value, nbytes: int) -> None:
        for line in range(0, nbytes, CACHE_LINE):
            self.named("llvm.prefetch.p0", ir.VoidType(), self.past(address, line), I32(0), I32(3), I32(1))

    def floats(self, integers: Value) -> Value:
        return self.sitofp(self.sext(integers, like(integers, I32)), like(integers, F32))

    def from_halves(self, bits: Value) -> Value:
        if self.chip.converts_halves:
            return self.fpext(self.bitcast(bits, like(bits, ir.HalfType())), like(bits, F32))
        moved = self.each("and_", self.each("shl", self.sext(bits, like(bits, I32)), 13), ~0x70000000)
        return self.each("fmul", self.bitcast(moved, like(bits, F32)), 2.0**112)


@dataclass(frozen=True)
class Routine:
    """A function that returns nothing. `emit` writes its body, given a `Code` and its arguments."""

    chip: Chip
    arguments: str  # a letter for each: p for a pointer, and i for a 64-bit integer
    emit: Callable[..., None]

    def address(self) -> int:
        """Compiles it into this process."""
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = self._machine()
        engine = llvm.create_mcjit_compiler(self._module(machine), machine)
        engine.finalize_object()
        _engines.append(engine)
        return int(engine.get_function_address("routine"))

    def assembly(self) -> str:
        """Its instructions, which may be for another kind of machine."""
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        machine = self._machine()
        return str(machine.emit_assembly(self._module(machine)))

    def _machine(self) -> Any:
        target = llvm.Target.from_triple(self.chip.triple)
        return target.create_target_machine(self.chip.name, self.chip.features, opt=3, jit=True)

    def _module(self, machine: Any) -> Any:
        module = ir.Module()
        module.triple = self.chip.triple
        kinds = [I8.as_pointer() if letter == "p" else I64 for letter in self.arguments]
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), kinds), "routine")
        code = Code(function.append_basic_block(), self.chip)
        self.emit(code, *function.args)
        code.ret_void()

        parsed = llvm.parse_assembly(str(module))
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()  # the vectors are as intended: further passes reorder sums, and spill them
        passes.add_instruction_combine_pass()
        passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return parsed
