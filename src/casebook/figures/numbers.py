"""Numbers as a reader expects them: 8,200, and never 8.2e+03."""

import re
from decimal import Decimal

# As Python prints them, with two digits of exponent. A literal of source code, such as 1e-5, is left alone.
_SCIENTIFIC = re.compile(r"`[^`]*`|(?<![\w.])(\d(?:\.\d+)?)e([+-]\d{2,3})(?!\w|\.\d)")
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def plain_numbers(text: str) -> str:
    """Writes each number out. One that would take too many zeros becomes a power of ten."""

    def written_out(found: re.Match[str]) -> str:
        if not found[1]:
            return found[0]
        if -7 < (power := int(found[2])) < 12:
            return f"{Decimal(found[0]).normalize():,f}"
        return ("" if found[1] == "1" else f"{found[1]} × ") + f"10{str(power).translate(_RAISED)}"

    return _SCIENTIFIC.sub(written_out, text)


def number_text(value: float, digits: int = 6) -> str:
    return plain_numbers(f"{value:,.{digits}g}")
