"""einsum and tensordot."""

__all__: list[str] = []
