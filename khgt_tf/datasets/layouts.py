"""Detects a file's format, separator and header from its first lines."""

import csv
import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from khgt_tf.common.errors import UserError, format_names
from khgt_tf.datasets.columns import Column, MissingColumnError, TableSchema
from khgt_tf.datasets.files import PARQUET_SIGNATURE, File

MAX_ROW_BYTES = 2_000_000
# A list or an object, as JSON or as Python prints it. "[deleted]" and "{GUID}" do not match.
NESTED_VALUE = r"""(\[\s*(["'{\[\d-][\s\S]*)?\]|\{\s*(["'][\s\S]*)?\})"""
_SEPARATORS = ("::", "\t", ",", ";", "|", " ")
_HEAD_CHARACTERS = 1 << 18
_MAX_TITLE_LINES = 20
_SAMPLE_LINE_COUNT = 100
_NUMBER = r"[-+]?\d[\d.,]*"
_DATE = r"\d+[-/.]\w+[-/.]\d+.*"


@dataclasses.dataclass(frozen=True)
class Layout:
    """How to parse a file.

    Attributes:
        kind: The format. "json_values" is an array or a sequence of multi-line objects, and
            "adjacency_lists" has a user and then that user's items on each line. An item's position
            in its line is a third column, which `--time_column` can select.
        names: The column names of a CSV file.
        separator: Between the cells of a CSV file.
        skipped_line_count: The lines before the first record.
        nested_names: The CSV columns whose cells are lists or objects.
        has_quoted_header: Whether the header line contains a quotation mark.
    """

    kind: Literal["csv", "json_lines", "json_values", "parquet", "adjacency_lists"]
    names: tuple[str, ...] = ()
    separator: str = ""
    skipped_line_count: int = 0
    nested_names: tuple[str, ...] = ()
    has_quoted_header: bool = False


class _Line(NamedTuple):
    number: int  # From 1.
    text: str


def detect_layout(file: File, schema: TableSchema) -> Layout:
    """Detects how to parse `file` as a table of `schema`.

    Raises:
        MissingColumnError: If a text file's header lacks a required column.
        UserError: If the file is empty, binary, or ambiguous without a flag.
    """
    if file.read_signature() == PARQUET_SIGNATURE:
        return Layout("parquet")
    lines = _read_first_lines(file)
    first_text = lines[0].text.strip()
    if re.match(r"\[\s*(\{|\]$|$)", first_text):
        return Layout("json_values")
    if first_text.startswith("{"):
        is_one_line = is_json(first_text) or first_text[-1] not in "{[,"
        return Layout("json_lines" if is_one_line else "json_values")

    layout = None if schema.uses_positions else _find_header(lines[:_MAX_TITLE_LINES], schema)
    layout = layout or _detect_without_known_header(file, lines, schema)
    if len({name.lower() for name in layout.names}) < len(layout.names):
        raise UserError(
            f"{file.name}, row {layout.skipped_line_count}: two columns have the same name."
        )
    return dataclasses.replace(layout, nested_names=_find_nested_columns(lines, layout))


def _read_first_lines(file: File) -> list[_Line]:
    """Returns the first non-blank lines, at least one."""
    with file.open_text() as stream:
        head = stream.read(_HEAD_CHARACTERS) + stream.readline(MAX_ROW_BYTES)
    if "\0" in head:
        raise UserError(f"{file.name}: not text. Save it as CSV, JSON, Parquet or .xlsx.")
    lines = [_Line(number, text) for number, text in enumerate(head.split("\n"), 1) if text.strip()]
    if not lines:
        raise UserError(f"{file.name}: the file is empty.")
    return lines[:_SAMPLE_LINE_COUNT]


def is_json(text: str) -> bool:
    """Returns whether `text` is one whole JSON value."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _find_header(lines: Sequence[_Line], schema: TableSchema) -> Layout | None:
    """Finds the first line that names all required columns. Title lines may precede it."""
    for index, line in enumerate(lines):
        for separator in _SEPARATORS:
            if separator == " ":
                cells = _split_cells(re.sub(r"^[#%]+ +", "", line.text), separator)
                # A title line has spaces too, but then the next line has another cell count.
                widths = [len(_split_cells(each.text, " ")) for each in lines[index + 1 :][:1]]
                is_plausible = widths == [len(cells)] and not re.search(r"[,;\t|]", line.text)
            else:
                cells = _split_cells(line.text, separator)
                has_other_separator = any(other in line.text for other in _SEPARATORS[:-1])
                is_plausible = len(cells) > 1 or not has_other_separator
            if is_plausible and not schema.count_missing_roles(cells):
                return _create_header_layout(cells, "\t" if len(cells) == 1 else separator, line)
    return None


def _detect_without_known_header(file: File, lines: Sequence[_Line], schema: TableSchema) -> Layout:
    if schema.is_log and set(schema.chosen) <= {"time"} and _is_adjacency_list(lines):
        return Layout("adjacency_lists", ("user", "item", "position"))
    first_line = lines[0]
    separator = next((each for each in _SEPARATORS if each in first_line.text.strip()), "\t")
    rows = [_split_cells(line.text, separator) for line in lines]
    first_row, width = rows[0], len(rows[0])
    has_header = _detect_header(rows) if schema.header is None else schema.header

    if schema.uses_positions:
        if has_header is None and schema.is_log:
            raise UserError(
                f"{file.name}: row {first_line.number}, {format_names(first_row)}, could be names "
                "or an event. Give --header or --noheader."
            )
        if has_header:
            return _create_header_layout(first_row, separator, first_line)
        numbered = tuple(f"column {position}" for position in range(1, width + 1))
        return Layout("csv", numbered, separator, first_line.number - 1)

    names = schema.default_order[:width]
    is_rating_numeric = "rating" not in names or _is_number(first_row[names.index("rating")])
    if len(names) == width and is_rating_numeric and (separator == "::" or schema.always_ordered):
        return Layout("csv", names, separator, first_line.number - 1)
    if has_header is False and schema.is_log and width > 1:
        # Among other files, a "::" file of another form is another table, not a damaged part.
        raise (MissingColumnError if separator == "::" else UserError)(
            f"{file.name}: it has no header, and row {first_line.number} is "
            f"{format_names(first_row)}. Give the columns by position, such as "
            f"{_suggest_positions(first_row)}."
        )
    # The line that is nearest to being a header makes the most useful message.
    other_rows = [
        _split_cells(line.text, each)
        for line in lines[:_MAX_TITLE_LINES]
        for each in _SEPARATORS[:-1]
    ]
    nearest = min([first_row, *other_rows], key=schema.count_missing_roles)
    raise schema.create_missing_error(file.name, [*map(Column, nearest)])


def _is_adjacency_list(lines: Sequence[_Line]) -> bool:
    has_only_integers = all(re.fullmatch(r"[\d ]+", line.text) for line in lines)
    return has_only_integers and len({len(line.text.split()) for line in lines}) > 1


def _detect_header(rows: Sequence[Sequence[str]]) -> bool | None:
    """Returns whether the first row is a header, or None if the cells do not show it."""
    if any(_is_number(cell) or re.fullmatch(_DATE, cell) for cell in rows[0]):
        return False
    has_numeric_column = any(all(map(_is_number, cells)) for cells in zip(*rows[1:], strict=False))
    return True if has_numeric_column else None


def _suggest_positions(cells: Sequence[str]) -> str:
    """Returns the column flags that a headerless row suggests."""
    positions: dict[str, int] = {}
    for position, cell in enumerate(map(str.strip, cells), 1):
        has_ids = "item" in positions
        if re.fullmatch(_DATE, cell) or (has_ids and re.fullmatch(r"\d{9,}(\.\d+)?", cell)):
            positions.setdefault("time", position)
        elif not has_ids:
            positions["item" if "user" in positions else "user"] = position
        elif not _is_number(cell):
            positions.setdefault("behavior", position)
        elif re.fullmatch(r"[1-9]([.,]\d+)?|10", cell):
            positions.setdefault("rating", position)
    return " ".join(f"--{role}_column={position}" for role, position in positions.items())


def _create_header_layout(cells: Sequence[str], separator: str, line: _Line) -> Layout:
    names = tuple(cell.strip() or f"column {position}" for position, cell in enumerate(cells, 1))
    if len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]):
        separator += " "
    return Layout("csv", names, separator, line.number, has_quoted_header='"' in line.text)


def _find_nested_columns(lines: Sequence[_Line], layout: Layout) -> tuple[str, ...]:
    rows = [
        _split_cells(line.text, layout.separator)
        for line in lines
        if line.number > layout.skipped_line_count and layout.kind == "csv"
    ]
    whole_rows = [row for row in rows if len(row) == len(layout.names)]
    return tuple(
        name
        for name, cells in zip(layout.names, zip(*whole_rows, strict=True), strict=False)
        if any(cells) and all(re.fullmatch(NESTED_VALUE, cell) for cell in cells if cell)
    )


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(_NUMBER, cell.strip()))


def _split_cells(text: str, separator: str) -> list[str]:
    if len(separator) > 1:
        return text.split(separator)
    return next(csv.reader([text[: csv.field_size_limit()]], delimiter=separator))
