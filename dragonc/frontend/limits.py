"""The sizes past which a program is refused. docs/language.md states them."""

SOURCE_CHARACTERS = 1_000_000
BRACKET_DEPTH = 200
IMPORT_DEPTH = 100
RANK = 16
INDICES_IN_SCOPE = 32
CONDITION_SIZE = 200
INLINED_SIZE = 200_000
