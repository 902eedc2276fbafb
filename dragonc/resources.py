"""Where the grammar, the templates and the library's layers lie."""

from pathlib import Path

PACKAGE = Path(__file__).parent
# A wheel holds them inside the package, a checkout beside it.
_ROOT = PACKAGE if (PACKAGE / "templates").is_dir() else PACKAGE.parent

GRAMMAR = _ROOT / "grammar"
TEMPLATES = _ROOT / "templates"
LAYERS = PACKAGE / "layers"
