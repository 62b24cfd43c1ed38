"""The public names and signatures. Programs depend on them, so data/public.txt may gain, but never lose."""

import enum
import importlib
import inspect
import re
from pathlib import Path

import pydantic
import torch

import qk

PINNED = Path(__file__).parent / "data/public.txt"
MODULES = [
    "qk",
    "qk.ascend",
    *(f"qk.quantization{part}" for part in ("", ".config", ".patterns", ".spec")),
    "qk.deploy",
]


def signature(function):
    """Without annotations, which each Python prints in its own way."""
    full = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in full.parameters.values() if p.name not in ("self", "cls")]
    return re.sub(r"<class '.*?(\w+)'>", r"\1", str(inspect.Signature(bare)))


def is_ours(owner):
    return owner.__module__.split(".")[0] == "qk"


def is_constructed(cls):
    """Users only receive what `qk.deploy` has, but for a runtime of their own."""
    return not cls.__module__.startswith("qk.deploy.") or cls.__name__ == "Runtime"


def describe_class(name, cls, exported):
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in cls)
        return
    bases = [base for base in cls.__mro__[1:] if base in exported]
    yield f"class {name}({', '.join(base.__name__ for base in bases)})"
    if issubclass(cls, pydantic.BaseModel):
        for key, field in cls.model_fields.items():
            plain = not field.is_required() and field.default_factory is None
            yield f"{name}.{key}" + (f" = {field.default!r}" if plain else "")
    elif is_constructed(cls) and cls.__init__ is not object.__init__:
        yield name + signature(cls.__init__)
    inherited = {ancestor for base in bases for ancestor in base.__mro__}
    owners = [base for base in cls.__mro__ if is_ours(base) and base not in inherited]
    described = (*dir(torch.nn.Module), *getattr(cls, "model_fields", ()))
    for key in sorted({key for owner in owners for key in (*vars(owner), *inspect.get_annotations(owner))}):
        if key.startswith(("_", "model_")) or key in described:
            continue
        member = getattr(cls, key, None)
        yield f"{name}.{key}" + (signature(member) if inspect.isroutine(member) else "")


def describe():
    modules = [importlib.import_module(name) for name in MODULES]
    public = {
        f"{module.__name__}.{key}": getattr(module, key) for module in modules for key in module.__all__
    }
    classes, first_name = list(filter(inspect.isclass, public.values())), {}
    for name, value in public.items():
        if first_name.setdefault(id(value), name) != name:
            yield f"{name} is {first_name[id(value)]}"
        elif inspect.isclass(value):
            yield from describe_class(name, value, classes)
        else:
            yield name + (signature(value) if inspect.isfunction(value) else "")
    presets = qk.quantization.QuantizerConfig.presets
    for key in dir(presets):
        if not key.startswith("_"):
            yield f"qk.quantization.QuantizerConfig.presets.{key}{signature(getattr(presets, key))}"
    for name, target in qk.TARGETS.items():
        yield f"qk.TARGETS[{name!r}] = {tuple(target)}"
    yield from sorted(
        text for schema in torch._C._jit_get_all_schemas() if re.match("qk::[^_]", text := str(schema))
    )


def extends(new, old):
    """Whether `new` is the signature `old`, with optional arguments added at its end."""
    arguments, arrow, results = old.partition(" -> ")
    pattern = re.escape(arguments[:-1]) + r"(, \*)?(, [^,=]+=[^,]+)+\)" + re.escape(arrow + results)
    return arguments.endswith(")") and re.fullmatch(pattern, new) is not None


def test_only_optional_arguments_at_the_end_extend_a_signature():
    old = "qk::f(Tensor x, int a=1) -> ()"
    assert extends("qk::f(Tensor x, int a=1, float? b=None) -> ()", old)
    assert extends("f(a=1, *, b=0)", "f(a=1)") and not extends("f(*, a=1, b=0)", "f(a=1)")
    for arguments in ("int a=1, int b", "int b=0, int a=1", "int a=2, int b=0", "int a=12"):
        assert not extends(f"qk::f(Tensor x, {arguments}) -> ()", old)
    assert not extends("qk::f(Tensor x, int a=1, int b=0) -> Tensor", old)


def test_public_names_and_signatures():
    pinned, present = set(PINNED.read_text().splitlines()), set(describe())
    assert not [old for old in pinned - present if not any(extends(new, old) for new in present)], (
        "these are gone or changed; only a new optional argument at the end is allowed"
    )
    assert not present - pinned, (
        "these are new: make them private, or pin them with `python tests/test_public.py`"
    )


if __name__ == "__main__":
    pinned = PINNED.read_text().splitlines()
    new = [line for line in describe() if line not in pinned]
    PINNED.write_text("".join(f"{line}\n" for line in (*pinned, *new)))
