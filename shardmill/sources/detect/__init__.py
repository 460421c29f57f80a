"""Telling what kind of source a path is, and writing a first recipe for it."""
