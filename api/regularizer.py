"""Weight decay."""

__all__: list[str] = []
