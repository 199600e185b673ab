"""Where items come from."""

__all__: list[str] = []
