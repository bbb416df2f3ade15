"""Each module has `rows()`, which yields `harness.Row`s."""
