from runners.sizes import size_of

__all__ = ["size_of"]
