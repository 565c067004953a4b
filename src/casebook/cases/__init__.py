"""A case's declared facts and parameters, and the errors that lead to it."""

from casebook.cases.facts import NAME_PATTERN, Case, all_cases, find_case, first_complaint, load_case
from casebook.cases.text_files import read_text

__all__ = ["NAME_PATTERN", "Case", "all_cases", "find_case", "first_complaint", "load_case", "read_text"]
