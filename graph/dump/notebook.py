"""What a notebook shows for a program or a plan."""

import contextlib

from oarlock.graph.dump.picture import Picture

# A cell cannot be zoomed or searched, so a larger picture says less than the text does.
_MOST_BOXES = 300


def mime_bundle(picture: Picture) -> dict[str, str]:
    """The text, and the picture too if it is small and Graphviz is there to draw it."""
    from oarlock.graph.dump.as_svg import GraphvizError, to_svg  # It is slow to import.

    bundle = {"text/plain": picture.text}
    if 0 < len(picture.boxes) <= _MOST_BOXES:
        with contextlib.suppress(GraphvizError):
            bundle["image/svg+xml"] = to_svg(picture)
    return bundle
