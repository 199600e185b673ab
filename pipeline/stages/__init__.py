"""The data stages. Each is also a method of `Pipeline`."""

__all__: list[str] = []
