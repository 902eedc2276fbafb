"""Where the grammar and the templates lie."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
# A wheel holds them inside the package, a checkout beside it.
_ROOT = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent

GRAMMAR = _ROOT / "grammar"
TEMPLATES = _ROOT / "templates"
