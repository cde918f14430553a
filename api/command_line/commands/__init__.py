"""Each module here is a subcommand of its name, and needs no other mention.

It has `SUMMARY`, `DESCRIPTION` and `EXAMPLES` for the help, `add_arguments(parser)`, and `run(options)`,
which may return an exit status, and raises one of Python's own errors for a user's mistake. To run a
user's code, whose errors and warnings are not ours to reword, it returns a function, which is called last.
All are imported for every command, so none imports LLVM or an extra before it runs.
"""
