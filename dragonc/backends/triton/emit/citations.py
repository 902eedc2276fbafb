"""The comment above each kernel, which quotes the lines of the source that it computes."""

import re
import textwrap
from collections.abc import Iterable, Sequence

from dragonc.backends.triton.emit.wrapping import LINE_WIDTH
from dragonc.ir.signature import Quotation
from dragonc.kernel_ir.plan import Launch, Plan

_WRAPPER = textwrap.TextWrapper(LINE_WIDTH, "# ", "#     ", break_on_hyphens=False, max_lines=8, placeholder=" ...")


class Citations:
    def __init__(self, plan: Plan, quotations: Iterable[Quotation]) -> None:
        self._launches = plan.launches
        texts = {(file, line): text for file, line, text in quotations}
        cited = dict.fromkeys(place for launch in self._launches for place in launch.report.lines)
        files = list(dict.fromkeys(file for file, _ in cited))
        self._comments = {
            (file, line): _comment(f"{_short_name(file, files)}:{line}  {texts.get((file, line), '')}")
            for file, line in cited
        }

    def heading(self, launch: Launch) -> str:
        if launch.report.lines:
            return "\n".join(self._comments[place] for place in launch.report.lines)
        # A table or a copy that the compiler made has no line of its own.
        readers = (other for other in self._launches if not set(other.kernel.reads).isdisjoint(launch.kernel.writes))
        places = sorted({place for reader in readers for place in reader.report.lines})
        names = ", ".join(buffer.name for buffer in launch.kernel.writes)
        purpose = f"Prepares {names} for:" if places else f"Writes {names}."
        return "\n".join([_comment(purpose), *(self._comments[place] for place in places)])


def _short_name(file: str, files: Sequence[str]) -> str:
    """Return the file's name with only the folders that tell it from the others, so that no home folder shows."""
    own, *others = (re.split(r"[/\\]", path) for path in (file, *(other for other in files if other != file)))
    count = next((n for n in range(1, len(own)) if all(other[-n:] != own[-n:] for other in others)), len(own))
    return "/".join(own[-count:])


def _comment(text: str) -> str:
    """Return a comment in printable ASCII, which no editor or encoding can take for the end of a line."""
    printable = re.sub(r"[^ -~]", lambda found: ascii(found[0])[1:-1], text)
    return _WRAPPER.fill(printable)
