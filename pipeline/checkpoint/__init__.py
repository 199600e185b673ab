"""What a run stores so that it can resume, and the checks that the pipeline is still the same one."""
