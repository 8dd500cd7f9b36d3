"""Which instance takes a call, and what happens when it fails. Nothing here does I/O."""
