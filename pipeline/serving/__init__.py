"""`serve`: a model that answers concurrent calls in batches."""
