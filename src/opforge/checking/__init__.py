"""The check of a conversion: a written file and a reference run on the same inputs, and each output is judged."""
