"""What the backends share in reading records that any tool may have written."""

import msgspec

MALFORMED = (ValueError, msgspec.DecodeError, RecursionError)
"""What decoding one bad record raises. It is skipped, and must not take its service's list along."""
