"""Reading and writing single elements at positions that tensors hold."""
