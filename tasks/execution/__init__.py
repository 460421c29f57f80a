"""Where a stage's work runs, and how its progress is shown."""
