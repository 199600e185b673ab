"""pipectl beside Grain, SPDL, tf.data and PyTorch's DataLoader: `make bench-peers ARGS="[WORKLOAD...]"`.

Each `with_*` module does the workloads in one library's way. Its function for a workload takes a `Job` and
the options of one setting, and returns an iterable of outputs, or a function that hands them to a callback.

SPDL's own image decoder needs FFmpeg's libraries; without them the table says that this setting failed.
"""
