"""General plumbing that every layer may use. Nothing here knows of programs or tensors."""
