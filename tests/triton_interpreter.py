"""Takes two chores out of Triton's interpreter. They are most of its time, and change no result."""

import dataclasses

from triton.runtime import interpreter


def hurry():
    # Every 32-bit sum and product is repeated in 64 bits, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    assert not builder.options.debug
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # Every call of a jitted function swaps the whole language for its interpreted form, which lasts until the
    # launch ends. Once for qk's functions and once for Triton's own is enough: they import it differently.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        package = function.__module__.partition(".")[0]
        if package not in patched:
            patched.add(package)
            return patch(function)
        return None

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
