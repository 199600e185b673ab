"""Running one pipeline on several hosts: how they find each other, share the work, and keep in step."""
