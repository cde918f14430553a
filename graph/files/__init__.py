"""The files that models and checkpoints are saved in. docs/saving.md describes the format."""
