"""Where rows go."""

__all__: list[str] = []
