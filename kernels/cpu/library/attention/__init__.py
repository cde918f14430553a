"""float32 attention and its gradient, whose memory grows with the length and not with its square.

`scores` has what both do to a row of scores: the scale, the masks and dropout.
"""
