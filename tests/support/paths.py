"""Where the tests find the checkout and their stored files."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
VERSION_1 = ROOT / "tests" / "data" / "version_1.safetensors"
VERSION_2 = ROOT / "tests" / "data" / "version_2.safetensors"
VERSION_2_FOLDS = ROOT / "tests" / "data" / "version_2_folds.safetensors"
ORBAX_CHECKPOINT = ROOT / "tests" / "data" / "orbax"
