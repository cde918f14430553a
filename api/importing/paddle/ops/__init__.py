"""The importers of Paddle's ops, a module for each family. Importing one adds it to the table."""

from oarlock.importing.paddle.ops import (  # noqa: F401
    arithmetic,
    arrays,
    constants,
    control_flow,
    detection,
    functions,
    images,
    layers,
    movement,
    recurrent,
    reductions,
    resizing,
)
