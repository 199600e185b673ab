"""What a pipeline is made of, apart from how it runs: declarations, and the protocols that they use."""
