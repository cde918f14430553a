"""Recording what runs do, and summing that up in tables."""
