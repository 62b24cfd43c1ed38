"""When observers and fake-quant switch on and off."""

from __future__ import annotations

from pydantic import model_validator

from qk.quantization._settings import Integer, IntegerOrNever, Value, key_error


class QATSchedule(Value):
    """Counts of `Quantizer.step()` at which a module's state changes. None or infinity is never.

    Args:
        enable_observer: Ranges are observed from this count.
        enable_fake_quant: Values are rounded from this count.
        disable_observer: Ranges stay as they are from this count.
        freeze_batch_norm: A folded batch norm keeps its statistics from this count.
    """

    enable_observer: Integer = 0
    enable_fake_quant: Integer = 0
    disable_observer: IntegerOrNever = None
    freeze_batch_norm: IntegerOrNever = None

    @model_validator(mode="after")
    def _check_order(self) -> QATSchedule:
        for name, count in self:
            if count is not None and count < 0:
                raise key_error(name, f"{name} is {count}, but cannot be negative")
        start, rounding, stop = self.enable_observer, self.enable_fake_quant, self.disable_observer
        if rounding < start:
            message = f"enable_fake_quant ({rounding}) cannot come before enable_observer ({start})"
            raise key_error("enable_fake_quant", message)
        if stop is not None and stop < rounding:
            message = f"disable_observer ({stop}) cannot come before enable_fake_quant ({rounding})"
            raise key_error("disable_observer", message)
        if stop == start:
            raise key_error("disable_observer", f"disable_observer must be above enable_observer ({start})")
        return self
