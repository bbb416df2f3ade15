"""Running a step over time, for `scan` and `Recurrent`: fused where `capture` has proved it, and else as written."""
