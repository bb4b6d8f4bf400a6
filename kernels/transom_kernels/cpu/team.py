"""The process's team of threads, which kernels share their work with.

A kernel calls `share`, which posts a *job* of numbered *items*. The caller takes items itself, and so does any
*helper* that is running. The job ends when its items are done: nobody waits for a thread that took none. An item's
result must not depend on who runs it, so results are the same at any width.

A helper that loses its core while it holds an item does hold the caller up. Three things keep that cheap:

- Helpers offer their core between items, so that a neighbour's turn seldom begins in the middle of one.
- A caller that is kept waiting sleeps, which frees its core for the helper.
- A helper that costs the caller more time than it saves rests for a while. So the team narrows, and widens again.
  It pays for keeping the caller waiting, and its part of any time for which the caller is crowded off its own core.
"""

import ctypes
import threading
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from transom_kernels.cpu import threads
from transom_kernels.cpu.compiling import serial
from transom_kernels.cpu.primitives import Pointer, at
from transom_kernels.cpu.threads import THREAD_CLOCK, WALL_CLOCK, exchange, fetch_add, load, nanoseconds

MOST_THREADS = 512

# Times are in nanoseconds.
_CALLER_SPIN = 100_000  # a few times what it costs to sleep and be woken
_TURN = 500_000  # between a helper's offers of its core; well under a scheduler's time slice
_MOST_CREDIT = 20_000_000  # so a stray stall is forgiven, and a new neighbour is noticed within a few
_FRESH_CREDIT = 8_000_000  # after a rest: enough that one unlucky time slice does not end the trial
_STALL_WEIGHT = 2  # a helper's work saves less than its own length, since threads share the memory's bandwidth
_SHORTEST_REST = 10_000_000  # it doubles each time, until the helper has earned full credit again
_LONGEST_REST = 320_000_000
_STALE_READING = 100_000  # the thread's clock takes a system call, which is too dear for every job

# The board is the words that all threads see. Those that are written at different times have their own cache line.
_LINE = 16
_UNCLAIMED, _ITEMS, _CODE, _ARGUMENTS = range(4)
_UNFINISHED, _FAILED, _CALLER_ASLEEP, _WAITING_SINCE, _CALLER_BELL = range(_LINE, _LINE + 5)
_SIZE, _SLEEPERS, _CALLER_LOST = range(2 * _LINE, 2 * _LINE + 3)
_TAKEN, _SHARED_TIME, _OFF_CORE, _OFF_CORE_READ_AT = range(3 * _LINE, 3 * _LINE + 4)
_SEATS = 4 * _LINE  # each helper's own words follow
_ASLEEP, _BELL, _RESTS, _SEAT_WORDS = range(4)

_SYMBOL = "transom_team_board"  # kernels find it by name, since an address could not be kept in their cache
_BOARD_WORDS = _SEATS + MOST_THREADS * _SEAT_WORDS
_growing = threading.Lock()
_helpers: list[threading.Thread] = []


def _new_board() -> Any:
    """It is never freed, since a helper may still be spinning on it while the interpreter exits."""
    allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
    address = allocate(("PyMem_RawCalloc", ctypes.pythonapi))(_BOARD_WORDS + _LINE, 8)
    address += -address % (8 * _LINE)
    llvm.add_symbol(_SYMBOL, address)
    words = (ctypes.c_int64 * _BOARD_WORDS).from_address(address)
    words[_SIZE] = 1
    words[_CALLER_BELL] = threads.new_bell()
    return words


_words = _new_board()


def resize(count: int) -> None:
    """Let jobs use this many threads, the caller's included. Helpers that are left over stay asleep."""
    count = min(count, MOST_THREADS)
    with _growing:
        while len(_helpers) < count - 1:
            _help.compile((types.int64,))  # here, so that no helper is inside the compiler when the process exits
            number = len(_helpers)
            _words[_SEATS + number * _SEAT_WORDS + _BELL] = threads.new_bell()
            helper = threading.Thread(target=_help, args=[number], name=f"kernel helper {number}", daemon=True)
            helper.start()
            _helpers.append(helper)
        _words[_SIZE] = count


def shared_seconds() -> float:
    """The time spent so far in jobs of several items. The rest of a step is serial."""
    return float(_words[_SHARED_TIME] / 1e9)


def rests() -> int:
    """How often a helper has stepped out so far."""
    return sum(_words[_SEATS + _RESTS :: _SEAT_WORDS])


@intrinsic
def _board(_typing: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
        module = builder.module
        return module.globals.get(_SYMBOL) or ir.GlobalVariable(module, ir.IntType(64), _SYMBOL)

    return types.CPointer(types.int64)(), generate


@serial
def size() -> int:
    """The most threads that a job may get. It guides how finely work is cut, and must never change a result."""
    return int(load(_board(), _SIZE))


@intrinsic
def share(typing: Any, function: Any, _items: Any, arguments: Any) -> Any:
    """In a kernel, run `function(item, *arguments)` for each item in `range(items)`, and return when all are done.

    Items start in order. If the team is taken, by another thread or by an enclosing job, the caller runs them all.
    """
    kinds = (types.int64, *map(types.unliteral, arguments))
    function.dispatcher.compile(kinds)
    compiled = function.dispatcher.overloads[kinds]
    run = typing.resolve_value_type(_run)
    run_signature = run.get_call_type(typing, (types.int64,) * 3, {})
    packed = types.Tuple(kinds[1:])

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        context.add_linking_libs([compiled.library])
        entry = _entry_point(context, builder.module, compiled, packed)
        stored = cgutils.alloca_once_value(builder, _borrowed(context, builder, packed, args[2]))
        code, address = (builder.ptrtoint(pointer, ir.IntType(64)) for pointer in (entry, stored))
        context.get_function(run, run_signature)(builder, [code, address, args[1]])

    return types.void(function, types.int64, packed), generate


def _borrowed(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """With arrays cut off from their reference counts, which threads would fight over. The caller keeps them alive."""
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder, value)
        array.meminfo = array.meminfo.type(None)
        return array._getvalue()
    if isinstance(kind, types.BaseTuple):
        for index, part in enumerate(kind):
            borrowed = _borrowed(context, builder, part, builder.extract_value(value, index))
            value = builder.insert_value(value, borrowed, index)
    return value


_ENTRY = ir.FunctionType(ir.IntType(1), [ir.IntType(64), ir.IntType(64)])


def _entry_point(context: Any, module: Any, compiled: Any, packed: Any) -> Any:
    """A function of the arguments' address and an item, which says whether the item raised."""
    entry = ir.Function(module, _ENTRY, module.get_unique_name("item"))
    entry.linkage = "internal"
    builder = ir.IRBuilder(entry.append_basic_block())
    address, item = entry.args
    arguments = builder.load(builder.inttoptr(address, context.get_value_type(packed).as_pointer()))
    values = [item, *cgutils.unpack_tuple(builder, arguments)]
    status, _ = context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, values)
    builder.ret(status.is_error)
    return entry


@intrinsic
def _item_fails(_typing: Any, _code: Any, _arguments: Any, _item: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.call(builder.inttoptr(args[0], _ENTRY.as_pointer()), args[1:])

    return types.boolean(types.int64, types.int64, types.int64), generate


@serial
def _run(code: int, arguments: int, items: int) -> None:
    board = _board()
    failed = False
    if items > 1 and not exchange(board, _TAKEN, 1):
        failed = _lead(board, code, arguments, items)
        exchange(board, _TAKEN, 0)
    else:
        for item in range(items):
            failed |= _item_fails(code, arguments, item)
    if failed:
        raise RuntimeError("A kernel failed, most likely for lack of memory.")


@serial
def _lead(board: Pointer, code: int, arguments: int, items: int) -> bool:
    """Post a job, work on it, and wait for the items that others took. Returns whether any failed."""
    started = nanoseconds(WALL_CLOCK)
    board[_CODE] = code
    board[_ARGUMENTS] = arguments
    board[_ITEMS] = items
    board[_UNFINISHED] = items
    board[_FAILED] = 0
    exchange(board, _UNCLAIMED, items)
    if started - board[_OFF_CORE_READ_AT] > _STALE_READING:
        board[_OFF_CORE] = _time_off_core()
        board[_OFF_CORE_READ_AT] = started
    _wake_two(board)
    done = 0
    while _run_an_item(board):
        done += 1
    elapsed = nanoseconds(WALL_CLOCK) - started
    if elapsed > _TURN:
        fetch_add(board, _CALLER_LOST, min(max(0, _time_off_core() - board[_OFF_CORE]), elapsed))
    if fetch_add(board, _UNFINISHED, -done) > done:
        _wait_for_helpers(board)
    board[_SHARED_TIME] += nanoseconds(WALL_CLOCK) - started
    return bool(board[_FAILED])


@serial
def _time_off_core() -> int:
    """This thread's, from an arbitrary start."""
    return int(nanoseconds(WALL_CLOCK) - nanoseconds(THREAD_CLOCK))


@serial
def _run_an_item(board: Pointer) -> bool:
    """The job is read only after an item is claimed. From then on, it cannot end until that item is reported."""
    unclaimed = fetch_add(board, _UNCLAIMED, -1)
    if unclaimed <= 0:
        return False
    if _item_fails(board[_CODE], board[_ARGUMENTS], board[_ITEMS] - unclaimed):
        exchange(board, _FAILED, 1)
    return True


@serial
def _wait_for_helpers(board: Pointer) -> None:
    since = nanoseconds(WALL_CLOCK)
    while load(board, _UNFINISHED):
        threads.pause()
        if nanoseconds(WALL_CLOCK) - since > _CALLER_SPIN:
            exchange(board, _WAITING_SINCE, since)
            exchange(board, _CALLER_ASLEEP, 1)
            # Whoever clears the flag decides: if a helper did, it rings, and that ring must be taken.
            if load(board, _UNFINISHED) or not exchange(board, _CALLER_ASLEEP, 0):
                threads.acquire(board[_CALLER_BELL], 1)


@serial
def _seat(board: Pointer, number: int) -> Pointer:
    return at(board, _SEATS + number * _SEAT_WORDS)


@serial
def _wake_two(board: Pointer) -> None:
    """Each helper that wakes does the same, so a large team starts without the caller calling on every one."""
    if not load(board, _SLEEPERS):
        return
    woken = 0
    for number in range(size() - 1):
        if woken == 2 or load(board, _UNCLAIMED) <= 1:
            return
        seat = _seat(board, number)
        if load(seat, _ASLEEP) and exchange(seat, _ASLEEP, 0):
            fetch_add(board, _SLEEPERS, -1)
            threads.ring(seat[_BELL])
            woken += 1


@serial
def _sleep(board: Pointer, seat: Pointer) -> None:
    """A job that is posted just before this misses the helper, which does no harm: the next one wakes it."""
    fetch_add(board, _SLEEPERS, 1)
    exchange(seat, _ASLEEP, 1)
    threads.acquire(seat[_BELL], 1)
    _wake_two(board)


@serial
def _report(board: Pointer, done: int) -> int:
    """Count items as finished. Returns how long a sleeping caller has waited, if they were the last."""
    if done and fetch_add(board, _UNFINISHED, -done) == done and exchange(board, _CALLER_ASLEEP, 0):
        waited = nanoseconds(WALL_CLOCK) - load(board, _WAITING_SINCE)
        threads.ring(board[_CALLER_BELL])
        return int(waited)
    return 0


@serial
def _take_turn(board: Pointer) -> tuple[int, int]:
    """Work on whatever is posted for about `_TURN`. Returns the time spent on items, and the caller's wait for them."""
    now = nanoseconds(WALL_CLOCK)
    end = now + _TURN
    worked = waited = 0
    while now < end:
        began = now
        done = 0
        while now < end and load(board, _UNCLAIMED) > 0 and _run_an_item(board):
            done += 1
            now = nanoseconds(WALL_CLOCK)
        worked += now - began
        waited += _report(board, done)
        threads.pause()
        now = nanoseconds(WALL_CLOCK)
    return worked, waited


@serial
def _help(number: int) -> None:
    """A helper's whole life. Its credit is the time that it has lately saved the caller."""
    board = _board()
    seat = _seat(board, number)
    credit = _MOST_CREDIT
    rest = _SHORTEST_REST
    paid_for = load(board, _CALLER_LOST)
    while True:
        before = _time_off_core()
        worked, waited = _take_turn(board)
        lost = max(0, _time_off_core() - before)
        stall = min(waited, lost)  # waiting for a long item on a running helper is no stall
        crowding = load(board, _CALLER_LOST) - paid_for
        paid_for += crowding
        credit += max(0, worked - lost) - _STALL_WEIGHT * stall - crowding // max(1, size() - 1)
        if credit >= _MOST_CREDIT:
            credit = _MOST_CREDIT
            rest = _SHORTEST_REST
        if credit < 0:
            seat[_RESTS] += 1
            threads.sleep_microseconds(rest // 1000)
            rest = min(2 * rest, _LONGEST_REST)
            credit = _FRESH_CREDIT
            paid_for = load(board, _CALLER_LOST)
        elif worked and number < size() - 1:
            threads.yield_core()
        else:
            _sleep(board, seat)
