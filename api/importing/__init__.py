"""What the readers of other frameworks' models share: the table of importers, and the program being built."""
