"""From a step in plain PyTorch to a cell or the body of a loop, only where it is proved that all steps are alike.

Dynamo, the front end of `torch.compile`, follows the step's bytecode without running it. `proof` has it follow steps
until one is seen to repeat, while `effects` notes what they would change and `caching` excuses a first step that only
fills a cache. `lowering` turns the graph of a step into the ATen calls of a `step.Step`, with the names of `naming`.
`translation` turns those calls into a cell or a body, through `translator`, `views` and the rules of `aten`.

`forms` and `trees` make any step a function of flat tensors. `selecting` lets Dynamo follow an index that is a tensor
without axes. For a `for` statement, `written` makes the proof, and `rolling` turns its indexing into sequences.

Under `torch.compile` the proof is made in the caller's trace, from `in_graph`. Otherwise a call enters at `proving`.
There `cache` finds a proof whose `guards` hold, or else `own_trace` starts a trace, and `comparison` checks the new
proof beside a real step. `missing_guards` and `substitutes` mend the places where Dynamo and Python differ.
"""
