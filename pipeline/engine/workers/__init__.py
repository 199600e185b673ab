"""Running `map`, `filter` and `flat_map` stages: inline, or in threads, tasks, processes or a Dask cluster.

`selection` picks an `Executor` for each group of fused stages. The `Dispatcher` cuts the input into
`WorkItem`s, the executor turns each into `PartialResult`s, and `FusedStages` makes chunks of those.
"""
