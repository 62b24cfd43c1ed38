"""What the instructions do, for those that the counted calls reach.

NVIDIA lists its instructions but does not define them. These follow their PTX counterparts, and are checked
by the results: every counted call must give the reference's bits.
"""

import operator

import numpy as np

OPERATIONS = {}
U32, I32, U64, I64, F32, F64 = np.uint32, np.int32, np.uint64, np.int64, np.float32, np.float64


def operation(*names):
    def register(function):
        OPERATIONS.update(dict.fromkeys(names, function))
        return function

    return register


def is_predicate(operand):
    return operand.lstrip("!U").startswith("P")


def split(operands):
    """The predicates that lead the operands, the values, and the predicates that follow those."""
    values = [i for i, operand in enumerate(operands) if not is_predicate(operand)]
    return operands[: values[0]], operands[values[0] : values[-1] + 1], operands[values[-1] + 1 :]


def integer(m, mods, operand):
    return m.read(operand).view(U32 if "U32" in mods else I32)


# Moves and memory


@operation("MOV", "R2R")
def move(m, mods, d, a):
    m.write(d, m.read(a))


@operation("S2R")
def special(m, mods, d, name):
    m.write(d, U32(0) if name == "SR_CgaCtaId" else m.special[name])


@operation("CS2R")
def clear_pair(m, mods, d, zero):
    m.write_wide(d, U64(0))


def access(m, space, mods, address):
    """The memory, each thread's index in it, and how many words it moves."""
    narrow = {"U8": np.uint8, "S8": np.int8, "U16": np.uint16, "S16": np.int16}
    dtype = next((narrow[mod] for mod in mods if mod in narrow), U32)
    words = 4 if "128" in mods else 2 if "64" in mods else 1
    memory, where = m.locate(space, address, dtype)
    assert not (where & (memory.itemsize * words - 1)).any(), "a misaligned access"
    return memory, where // memory.itemsize, words


def load(m, space, mods, d, address):
    memory, index, words = access(m, space, mods, address)
    for word in range(words):
        value = np.zeros(m.size, memory.dtype)
        value[m.mask] = memory[index + word]
        m.write(d, value, word)


def store(m, space, mods, address, a):
    memory, index, words = access(m, space, mods, address)
    for word in range(words):
        memory[index + word] = np.broadcast_to(m.read(a, word), m.size)[m.mask].astype(memory.dtype)


for space in "GSC":
    OPERATIONS["LD" + space] = lambda m, *rest, space=space: load(m, space, *rest)
    OPERATIONS["ST" + space] = lambda m, *rest, space=space: store(m, space, *rest)


@operation("SHFL")
def shuffle(m, mods, _, d, a, b, last_lane):
    m.check_together()
    lanes = {"BFLY": m.lane, "IDX": m.lane & ~31}[mods[0]] ^ (m.read(b) & 31)
    m.write(d, m.read(a)[lanes])


@operation("VOTE", "VOTEU")
def vote(m, mods, *operands):
    *ballot, p, a = operands
    flags = m.test(a) & m.mask
    for d in ballot:
        m.write(d, np.packbits(flags, bitorder="little").view(U32).repeat(32))
    agreed = (flags | ~m.mask).reshape(-1, 32).all(1) if "ALL" in mods else flags.reshape(-1, 32).any(1)
    m.set(p, agreed.repeat(32))


# Integers


def addend(m, operand):
    """A negated register is its complement plus one, which may carry."""
    if operand[0] == "-" and "R" in operand:
        return (~m.read(operand[1:])).astype(U64) + 1
    return m.read(operand).astype(U64)


def write_sum(m, d, total, carries_out, carries_in):
    total = sum((m.test(carry) for carry in carries_in), total)
    m.write(d, total)
    for k, carry in enumerate(carries_out):
        m.set(carry, total >> 32 > k)


@operation("IADD3", "VIADD")
def add(m, mods, d, *operands):
    out, values, carries = split(operands)
    write_sum(m, d, sum(addend(m, value) for value in values), out, carries)


@operation("IMAD")
def multiply_add(m, mods, d, *operands):
    out, (a, b, c), carries = split(operands)
    if "WIDE" not in mods and "HI" not in mods:
        return m.write(d, sum((m.test(carry) for carry in carries), m.read(a) * m.read(b) + m.read(c)))
    product = (integer(m, mods, a).astype(I64) * integer(m, mods, b)).view(U64)
    total = sum((m.test(carry) for carry in carries), product + m.read_wide(c))
    for carry in out:
        m.set(carry, total < product)
    return m.write_wide(d, total) if "WIDE" in mods else m.write(d, total >> 32)


@operation("LEA")
def shift_add(m, mods, d, *operands):
    out, (a, b, *high, shift), carries = split(operands)
    low = m.read(a)
    top = (low.view(I32) >> 31).view(U32) if "SX32" in mods else m.read(high[0]) if high else U32(0)
    shifted = (top.astype(U64) << 32 | low) << int(shift, 16)
    write_sum(m, d, (shifted >> 32 if "HI" in mods else shifted & 0xFFFFFFFF) + addend(m, b), out, carries)


@operation("SHF")
def funnel_shift(m, mods, d, low, count, high):
    width = 32 if {"U32", "S32"} & set(mods) else 64
    count = m.read(count) % width if "W" in mods else np.minimum(m.read(count), min(width, 63))
    both = (m.read(high).astype(U64) << 32 | m.read(low)).view(I64 if {"S32", "S64"} & set(mods) else U64)
    shifted = both << count if "L" in mods else both >> count
    m.write(d, shifted >> 32 if "HI" in mods else shifted)


def look_up(table, a, b, c):
    rows = [
        (a if k & 4 else ~a) & (b if k & 2 else ~b) & (c if k & 1 else ~c)
        for k in range(8)
        if int(table, 16) >> k & 1
    ]
    return sum(rows, a ^ a)  # no two rows are true together


@operation("LOP3")
def logic(m, mods, *operands):
    out, (d, *values, table), _ = split(operands)
    result = look_up(table, *map(m.read, values))
    m.write(d, result)
    for p in out:
        m.set(p, result != 0)


@operation("PLOP3")
def predicate_logic(m, mods, p, _, a, b, c, table, unused):
    m.set(p, look_up(table, m.test(a), m.test(b), m.test(c)))


@operation("PRMT")
def permute(m, mods, d, low, selector, high):
    both, result = m.read(high).astype(U64) << 32 | m.read(low), U64(0)
    for k in range(4):
        choice = m.read(selector) >> 4 * k
        byte = both >> (choice & 7) * 8 & 0xFF
        result = result | np.where(choice & 8, (byte >> 7) * 0xFF, byte) << 8 * k
    m.write(d, result)


@operation("SEL")
def select(m, mods, d, a, b, p):
    m.write(d, np.where(m.test(p), m.read(a), m.read(b)))


@operation("VIMNMX")
def extreme(m, mods, d, a, b, least):
    a, b = integer(m, mods, a), integer(m, mods, b)
    m.write(d, np.where((a < b) == m.test(least), a, b))


@operation("VIMNMX3")
def extreme_of_three(m, mods, d, *operands):
    values = np.broadcast_arrays(*(integer(m, mods, each) for each in operands[:3]))
    m.write(d, np.where(m.test(operands[3]), np.min(values, 0), np.max(values, 0)))


@operation("VIADDMNMX")
def add_extreme(m, mods, d, a, b, c, least):
    a, b = integer(m, mods, a) + integer(m, mods, b), integer(m, mods, c)
    m.write(d, np.where((a < b) == m.test(least), a, b))


@operation("P2R")
def pack_predicates(m, mods, d, file, a, chosen):
    shift, chosen = 8 * int(mods[0][1]) if mods else 0, int(chosen, 16)
    bits = sum(m.test(f"{file[:-1]}{k}").astype(U32) << k for k in range(7) if chosen >> k & 1)
    m.write(d, m.read(a) & ~U32(chosen << shift) | bits << shift)


@operation("R2P")
def unpack_predicates(m, mods, file, a, chosen):
    register, _, byte = a.partition(".B")
    for k in range(7):
        if int(chosen, 16) >> k & 1:
            m.set(f"{file[:-1]}{k}", m.read(register) >> (8 * int(byte or 0) + k) & 1 == 1)


# Comparisons


def set_compared(m, mods, p, result, other):
    m.set(p, result & m.test(other) if "AND" in mods else result | m.test(other))


@operation("ISETP")
def compare_integers(m, mods, p, _, a, b, other, low_words=None):
    a, b = integer(m, mods, a), integer(m, mods, b)
    result = getattr(operator, mods[0].lower())(a, b)
    set_compared(m, mods, p, np.where(a == b, m.test(low_words), result) if low_words else result, other)


def compare_floats(m, dtype, mods, p, _, a, b, other):
    a, b = flushed(mods, m.read_float(a, dtype)), flushed(mods, m.read_float(b, dtype))
    unordered = np.isnan(a) | np.isnan(b)
    if mods[0] in ("NAN", "NUM"):
        result = unordered == (mods[0] == "NAN")
    else:
        result = np.where(unordered, mods[0].endswith("U"), getattr(operator, mods[0][:2].lower())(a, b))
    set_compared(m, mods, p, result, other)


OPERATIONS["FSETP"] = lambda m, *rest: compare_floats(m, F32, *rest)
OPERATIONS["DSETP"] = lambda m, *rest: compare_floats(m, F64, *rest)


# Floats


def flushed(mods, value):
    return value * (abs(value) >= np.finfo(F32).tiny) if "FTZ" in mods else value


def arithmetic(name, dtype, function):
    def apply(m, mods, d, *operands):
        assert set(mods) <= {"FTZ"}, "only rounding to nearest is modelled"
        m.write(d, flushed(mods, function(*(flushed(mods, m.read_float(a, dtype)) for a in operands))))

    OPERATIONS[name] = apply


arithmetic("FADD", F32, np.add)
arithmetic("FMUL", F32, np.multiply)
arithmetic("FFMA", F32, lambda a, b, c: (a.astype(F64) * b + c).astype(F32))
arithmetic("DADD", F64, np.add)
arithmetic("DMUL", F64, np.multiply)


@operation("HFMA2")
def move_halves(m, mods, d, a, b, high, low):
    """The compiler uses 0 * 0 + (high, low) to load a constant."""
    assert (a, b) == ("-RZ", "RZ")
    m.write(d, np.array([low, high], np.float16).view(U32)[0])


@operation("HADD2")
def widen_half(m, mods, d, a, b):
    """The compiler uses -0 + b to convert from float16."""
    assert (mods, a, b[-6:]) == (["F32"], "-RZ", ".H0_H0")
    m.write(d, m.read(b[:-6]).astype(np.uint16).view(np.float16).astype(F32))


@operation("MUFU")
def reciprocal(m, mods, d, a):
    assert mods == ["RCP"]
    m.write(d, 1 / m.read_float(a))


@operation("FCHK")
def check_division(m, mods, p, a, b):
    """Whether a / b needs the slow path. This takes it for a zero too, which can only raise a count."""
    sizes = np.abs(np.broadcast_arrays(m.read_float(a), m.read_float(b)))
    m.set(p, ~((sizes > 2.0**-60) & (sizes < 2.0**60)).all(0))


@operation("FSEL")
def select_float(m, mods, d, a, b, p):
    m.write(d, np.where(m.test(p), m.read_float(a), m.read_float(b)))


@operation("FMNMX")
def extreme_float(m, mods, d, a, b, least):
    a, b = m.read_float(a), m.read_float(b)
    low, high = (np.minimum, np.maximum) if "NAN" in mods else (np.fmin, np.fmax)
    m.write(d, np.where(m.test(least), low(a, b), high(a, b)))


def rounded(m, mods, a):
    modes = {"TRUNC": np.trunc, "FLOOR": np.floor, "CEIL": np.ceil}
    return next((modes[mod] for mod in mods if mod in modes), np.rint)(
        m.read_float(a, F64 if "F64" in mods else F32)
    )


@operation("FRND")
def round_float(m, mods, d, a):
    m.write(d, rounded(m, mods, a))


@operation("F2I")
def to_integer(m, mods, d, a):
    m.write(d, np.nan_to_num(rounded(m, mods, a).astype(F64)).clip(-(2**31), 2**31 - 1).astype(I32))


@operation("I2FP", "I2F")
def from_integer(m, mods, d, a):
    assert not {"S64", "U64"} & set(mods)
    m.write(d, integer(m, mods, a).astype(F64 if "F64" in mods else F32))


@operation("F2F")
def change_width(m, mods, d, a):
    to, source = ({"F32": F32, "F64": F64}[mod] for mod in mods)
    m.write(d, m.read_float(a, source).astype(to))


@operation("F2FP")
def pack_pair(m, mods, d, high, low):
    def narrowed(operand):
        if mods[0] == "F16":
            return m.read_float(operand).astype(np.float16).view(np.uint16).astype(U32)
        bits = m.read(operand)
        return np.where(np.isnan(bits.view(F32)), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)

    m.write(d, narrowed(high) << 16 | narrowed(low))
