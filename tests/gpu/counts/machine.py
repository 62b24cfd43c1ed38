"""Runs sm_90 machine code on the host's memory, and counts the instructions that its warps issue.

A register is an array with an element for each thread of a batch of blocks. Threads that have branched apart
are kept as separate masks, and the one at the lowest address goes first, so they join again where their paths
meet. A warp issues an instruction if any of its threads is there, whatever their predicates say.
"""

import ctypes
import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from operations import OPERATIONS

WARP = 32
ARGUMENTS = 0x210  # where a kernel's arguments start in the constant bank
SHARED_BYTES = 1 << 16
BATCH = 128  # blocks
LOWEST_ADDRESS = 1 << 12
MEMORY = np.frombuffer((ctypes.c_uint8 * (1 << 47)).from_address(LOWEST_ADDRESS), np.uint8)


@dataclass
class Instruction:
    guard: str
    name: str
    modifiers: list
    operands: list


def parse(listing):
    """cuobjdump's text for one kernel, as instructions by address."""
    code = {}
    for address, guard, opcode, rest in re.findall(r"/\*(\w{4,5})\*/\s+(?:@(\S+) )?([\w.]+)(.*?);", listing):
        name, *modifiers = opcode.split(".")
        operands = rest.replace(".reuse", "").replace(",", " ").split()
        code[int(address, 16)] = Instruction(guard, name, modifiers, operands)
    return code


def run(code, blocks, threads, arguments):
    """Runs a grid. Returns the number of instructions issued, times the 32 threads of a warp."""
    shapes = np.array([threads, 1, 1, blocks, 1, 1], np.uint32).tobytes()  # blockDim and gridDim
    constants = np.frombuffer(
        shapes.ljust(ARGUMENTS, b"\0") + arguments + bytes(-len(arguments) % 16), np.uint8
    )
    with np.errstate(all="ignore"):
        batches = (range(first, min(first + BATCH, blocks)) for first in range(0, blocks, BATCH))
        return WARP * sum(Machine(constants, batch, threads).run(code) for batch in batches)


class Machine:
    def __init__(self, constants, blocks, threads):
        self.size, self.threads = len(blocks) * threads, threads
        self.lane = np.arange(self.size)
        self.special = {"SR_TID.X": self.lane % threads, "SR_CTAID.X": self.lane // threads + blocks[0]}
        self.constants, self.shared = constants, np.zeros(len(blocks) * SHARED_BYTES, np.uint8)
        self.registers = defaultdict(lambda: np.zeros(self.size, np.uint32))
        self.predicates = defaultdict(lambda: np.zeros(self.size, bool))
        self.alive = np.ones(self.size, bool)
        self.waiting = {0: self.alive.copy()}  # the threads at each address
        self.mask = self.alive  # those for which the present instruction takes effect

    def run(self, code):
        issued = 0
        while self.waiting:
            address, present = self.next_threads(code)
            instruction = code[address]
            issued += np.count_nonzero(np.packbits(present).view(np.uint32))
            self.mask = present & self.test(instruction.guard) if instruction.guard else present
            self.everyone = self.mask.all()
            jumped = self.mask.any() and self.execute(instruction)
            self.go(address + 16, present & ~self.mask if jumped else present)
        return issued

    def next_threads(self, code):
        for address in sorted(self.waiting):
            present = self.waiting.pop(address)
            held = self.held_at(code[address], present)
            if held is None:
                return address, present
            self.go(address, present & held)
            if (present & ~held).any():
                return address, present & ~held
        raise RuntimeError("every thread waits for another")

    def held_at(self, instruction, present):
        """At a barrier, the threads whose warp or block has not all arrived."""
        if instruction.name not in ("BAR", "BSYNC", "WARPSYNC"):
            return None
        late = self.alive & ~present
        if instruction.name == "BSYNC":
            late &= self.predicates[instruction.operands[0]]
        span = self.threads if instruction.name == "BAR" else WARP
        return late.reshape(-1, span).any(1).repeat(span) if late.any() else None

    def go(self, address, threads):
        if threads.any():
            self.waiting[address] = threads | self.waiting[address] if address in self.waiting else threads

    def execute(self, i):
        """Returns whether the threads in the mask have left the straight path."""
        match i.name, i.operands:
            case "BRA" | "CALL", [*conditions, target]:
                # BRA.DIV leads to a path for warps that have come apart, which check_together() rules out.
                if "DIV" in i.modifiers:
                    return False
                for condition in conditions:
                    self.mask = self.mask & self.test(condition)
                self.go(int(target, 16), self.mask)
            case "RET", [register, _]:
                targets = self.read(register)
                for target in np.unique(targets[self.mask]):
                    self.go(int(target), self.mask & (targets == target))
            case "EXIT", []:
                self.alive = self.alive & ~self.mask
            case "BSSY", [barrier, _]:
                others = ~self.mask.reshape(-1, WARP).any(1).repeat(WARP)
                self.predicates[barrier] = self.mask | (self.predicates[barrier] & others)
                return False
            case "BREAK", [barrier]:
                self.set(barrier, False)
                return False
            case "BAR" | "BSYNC" | "WARPSYNC" | "NOP" | "CCTL", _:
                return False
            case _:
                # An instruction on the uniform registers does what its namesake does.
                name = i.name.removeprefix("U").replace("2UR", "2R")
                if name not in OPERATIONS:
                    raise NotImplementedError(f"operations.py lacks {i}")
                OPERATIONS[name](self, i.modifiers, *i.operands)
                return False
        return True

    def check_together(self):
        counts = self.mask.reshape(-1, WARP).sum(1)
        assert np.isin(counts, (0, WARP)).all(), "lanes exchange values while their warp has come apart"

    # Operands

    def test(self, predicate):
        if predicate.startswith("!"):
            return ~self.test(predicate[1:])
        return np.True_ if predicate.endswith("PT") else self.predicates[predicate]

    def set(self, predicate, value):
        if not predicate.endswith("PT"):
            self.predicates[predicate] = np.where(self.mask, value, self.predicates[predicate])

    def read(self, operand, word=0):
        """The bits of a number, or of a register or one that follows it."""
        if operand[0] == "~" or (operand[0] == "-" and "R" in operand):
            bits = self.read(operand[1:], word)
            return ~bits if operand[0] == "~" else -bits
        if operand.endswith("RZ"):
            return np.uint32(0)
        if "R" in operand:
            return self.registers[following(operand, word)]
        return np.uint32(int(operand, 16) >> 32 * word & 0xFFFFFFFF)

    def read_wide(self, operand):
        return self.read(operand, 1).astype(np.uint64) << 32 | self.read(operand)

    def read_float(self, operand, dtype=np.float32):
        if "R" not in operand:
            return dtype(operand.replace("QNAN", "NAN"))
        name = operand.strip("-|")
        value = (self.read(name) if dtype == np.float32 else self.read_wide(name)).view(dtype)
        value = abs(value) if "|" in operand else value
        return -value if operand[0] == "-" else value

    def write(self, register, value, word=0):
        """A float is written as its bits, and an integer as its low 32."""
        if value.dtype == np.float64:
            return self.write_wide(register, value.view(np.uint64))
        if register.endswith("RZ"):
            return None
        bits = value.view(np.uint32) if value.dtype == np.float32 else value.astype(np.uint32, copy=False)
        name = following(register, word)
        whole = self.everyone and bits.ndim
        self.registers[name] = bits if whole else np.where(self.mask, bits, self.registers[name])
        return None

    def write_wide(self, register, bits):
        self.write(register, bits)
        self.write(register, bits >> 32, 1)

    def locate(self, space, operand, dtype):
        """A memory as an array of `dtype`, and the index in it for each thread in the mask."""
        address = np.zeros(self.size, np.int64)
        for term in operand[operand.rindex("[") + 1 : -1].split("+"):
            wide = term.endswith(".64") or (space == "G" and term[0] == "U")
            term = term.removesuffix(".64")
            address += self.read_wide(term).view(np.int64) if wide else self.read(term).view(np.int32)
        memory = {"G": MEMORY, "S": self.shared, "C": self.constants}[space]
        if space == "S":
            address += self.lane // self.threads * SHARED_BYTES
        address = address[self.mask] - (LOWEST_ADDRESS if space == "G" else 0)
        return memory.view(dtype), address


def following(register, word):
    file, number = register.split("R")
    return f"{file}R{int(number) + word}"
