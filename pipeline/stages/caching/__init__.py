"""The `cache` stage and its two stores."""
