"""`static.compare`: running a program two ways, and finding where the results first part."""
