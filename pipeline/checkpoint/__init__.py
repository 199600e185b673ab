"""This package stores what a run needs to resume, and checks that the pipeline is still the same one."""
