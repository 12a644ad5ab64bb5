"""How numbers are printed in progress lines, tables and reports."""

_LARGEST_IN_FULL = 1e9


def format_number(value: float, spec: str) -> str:
    """Formats `value` by `spec`. A huge one, as a diverged run gives, gets an exponent instead."""
    if abs(value) < _LARGEST_IN_FULL:
        return format(value, spec)
    return format(value, "+.2e" if spec.startswith("+") else ".2e")
