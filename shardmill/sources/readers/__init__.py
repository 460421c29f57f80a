"""A module for each kind of source, from its options to its samples."""
