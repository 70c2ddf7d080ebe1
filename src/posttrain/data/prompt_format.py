"""The `--prompt-format` template: `{column}` is filled in, and everything else, LaTeX too, is text."""

import re
from collections.abc import Mapping

from posttrain.core.errors import UserError

_TYPED_NEWLINE = re.compile(r"\\n(?!(?:e|eq|eg|u|abla|otin|mid|leq|geq|ewline)(?![A-Za-z]))")
_BRACES = re.compile(
    r"""
      \{\{ (?P<escaped> [^{}]* ) \}\}
    | (?: \\[A-Za-z]+ | [_^] ) (?: \{ [^{}]* \} )+     # arguments, as in \frac{a}{b} and x^{n}
    | (?<!\\) \{ (?P<field> [^\W\d] [\w .-]* ) \}
    """,
    re.VERBOSE,
)


class PromptFormat:
    def __init__(self, template: str) -> None:
        self._template = _TYPED_NEWLINE.sub("\n", template)
        names = (match["field"] for match in _BRACES.finditer(self._template))
        self.fields = tuple(dict.fromkeys(filter(None, names)))
        if not self.fields:
            raise UserError(
                f"--prompt-format {template!r} names no column, so every prompt would be the same. "
                "Put one in single braces, as in 'Question: {question}\\nAnswer:'."
            )

    def fill(self, values: Mapping[str, str]) -> str:
        """One pass over the template alone, so braces in the values are never looked at."""

        def replacement(match: re.Match[str]) -> str:
            if match["field"]:
                return values[match["field"]]
            return match[0] if match["escaped"] is None else match[0][1:-1]

        return _BRACES.sub(replacement, self._template)
