"""Reading tables as columns. All but `fields` import pyarrow, and load only when a source is opened."""
