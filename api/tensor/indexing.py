"""Reading and writing at positions that tensors hold."""

__all__: list[str] = []
