"""What the rest of the API knows about replacing Paddle: the names that Oarlock lacks, and script mode.

The script runner itself imports all of Oarlock, so it is a package of its own, `oarlock.scripts`.
"""
