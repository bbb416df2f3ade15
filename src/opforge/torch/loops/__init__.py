"""`fuse`: the `for` loops that a function already has, run as fused loops.

Before a call: `sources` finds a function's syntax tree, `variables` finds what each loop reads and carries, `laziness`
and `rewriting` change the tree, and `calls` does the same for each function that the new one calls.

During a call: the loop's own body stays where it was, and runs whatever is not fused. Between two steps `driving` may
take over. `iterables` tells it the items of later steps and `places` where the states are kept. `capture.written`
proves for how long the steps are alike, and `running` runs those. `deferred` and `lists` hold what is not computed or
built unless somebody looks at it.
"""
