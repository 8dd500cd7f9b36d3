"""Help for testing apps and backends."""
