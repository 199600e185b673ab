"""Work on a Dask cluster. Importing a module of this package needs `distributed`."""
