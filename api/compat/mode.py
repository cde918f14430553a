"""Whether this process runs a script that imports Oarlock as `paddle`, and so expects Paddle's files."""

# `scripts.aliasing` sets this, in the script's process and in each of its children.
is_script = False
