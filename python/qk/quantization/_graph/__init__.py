"""Graph mode: our own pass over the graphs of `qk._capture`.

`matching` has patterns annotate the eval graph with requests, `sharing` settles those on one quantizer for
each edge, `placement` builds the quantizers and layers, and `rewrite` puts them into each mode's graph.
"""
