"""Eager mode: no graph is captured, and ops are quantized as the model's own code calls them.

`tracer` runs the example and `planner` gives each op that it meets its quantizers. From then on,
`interception` hands each module's ops to its `quantizers`.
"""
