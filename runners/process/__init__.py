"""Worker processes. `worker` is the parent's side, and `main` and `server` run in the child."""
