"""From a step in plain PyTorch to a cell or the body of a loop, only where it is proved that all steps are alike.

Dynamo, the front end of `torch.compile`, follows the step's bytecode without running it. `proof` has it follow steps
until one is seen to repeat, while `effects` notes what they would change and `caching` excuses a first step that only
fills a cache. `lowering` turns the graph of a step into the ATen calls of a `step.Step`, with the names of `naming`.
`translation` turns those calls into a cell or a body, through `translator`, `views` and the rules of `aten`.

`selecting` lets Dynamo follow an index that is a tensor without axes.

Under `torch.compile` that happens in the caller's trace, from `in_graph`. Otherwise `own_trace` starts a trace,
`guards` keeps what it assumed, `cache` finds the proof whose guards hold, and `comparison` checks a new one beside a
real step. `missing_guards` and `substitutes` mend the places where Dynamo sees less, or otherwise, than Python does.
"""
