"""Folders, buckets, archives and downloads as one kind of tree."""
