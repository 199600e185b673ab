"""Reading tables as columns. The modules that import pyarrow load only when a source is opened."""
