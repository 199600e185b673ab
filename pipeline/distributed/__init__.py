"""The hosts of one run: how they find each other, and how they agree."""
