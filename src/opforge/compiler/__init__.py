"""The loop compiler: from the graph of one step to machine code for all steps."""
