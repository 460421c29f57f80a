"""Prefect tasks: each decides reuse from the store, calls the library, and returns a small reference."""
