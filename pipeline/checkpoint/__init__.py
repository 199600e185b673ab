"""What a run stores so that it can resume, and the check that it resumes over the same pipeline."""
