"""A timed ratio fails its gate only when it is further below its target than a busy machine explains."""

NOISE = 0.75
