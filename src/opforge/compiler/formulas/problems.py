"""Bad data for which PyTorch on a GPU does not make the host wait, but fails a device-side assertion."""

BAD_INDEX = "an index is outside its axis"
BAD_PROBABILITY = "a probability is not in [0, 1]"
BAD_WEIGHTS = "the weights of a multinomial draw are negative, not finite, or all zero"
# None is the compiler's own name for an index outside its table.
ASSERTED = frozenset({None, BAD_INDEX, BAD_PROBABILITY, BAD_WEIGHTS})
