"""Quantization-aware training: the Quantizer, with its specs and configs."""
