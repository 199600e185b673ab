"""What all file sources share: finding files, opening them, and the order in which their records are read."""
