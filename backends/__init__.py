"""One module or package per registry, found by URL scheme."""
