"""What changes the course of training while it runs: skipped steps, and callbacks."""
