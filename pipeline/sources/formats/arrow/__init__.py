"""The Parquet and Arrow sources."""
