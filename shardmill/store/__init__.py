"""Storage: files by URI, the store's objects, its caches and its published versions."""
