"""Loading and checking a recipe before any work, and before Prefect is imported."""
