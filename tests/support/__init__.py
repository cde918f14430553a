"""What several test modules share: models, programs, reference results and harnesses."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
