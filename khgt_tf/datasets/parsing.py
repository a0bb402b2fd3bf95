"""Parses one file or in-memory table with DuckDB, into columns of text."""

import contextlib
import csv
import dataclasses
import functools
import glob
import itertools
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from duckdb import DuckDBPyRelation

from khgt_tf.common.errors import UserError
from khgt_tf.datasets.columns import Column, ListKey
from khgt_tf.datasets.files import File
from khgt_tf.datasets.frames import convert_to_arrow
from khgt_tf.datasets.layouts import MAX_ROW_BYTES, Layout, is_json
from khgt_tf.datasets.nested import UNEQUAL_LISTS, list_fields, quote_string, select_text

_Result = TypeVar("_Result")

_BATCH_ROW_COUNT = 1 << 18
_MAX_EXACT_INTEGERS = {"float": 1 << 24, "double": 1 << 53}
_NOT_UTF8 = "not UTF-8 text. Give its encoding, such as --encoding=latin-1"
_NOT_AN_OBJECT = "not one whole JSON object"
_ROW_TOO_LONG = "the row is longer than the limit of 2 MB"
_CAUSES_BY_DUCKDB_TEXT = {
    "Invalid unicode": _NOT_UTF8,
    "invalid UTF-8": _NOT_UTF8,
    "unterminated quote": "a quotation mark is not closed",
    "state machine": "a quotation mark is stray",
    "Maximum line size": _ROW_TOO_LONG,
    "maximum_object_size": _ROW_TOO_LONG,
    "Malformed JSON": _NOT_AN_OBJECT,
}


class _Dialect(NamedTuple):
    quote: str
    escape: str
    # Whether it is an error for quotes to enclose a line break and a whole row's tabs.
    rejects_merged_rows: bool = False


@dataclasses.dataclass(frozen=True)
class RawTable:
    """One file or in-memory table that is ready to be queried.

    Attributes:
        name: The name for messages.
        columns: All columns, with nested fields flattened.
        relations: The records. A CSV file has one relation for each quoting dialect to try.
        file: The file, if the table is one.
        layout: The file's layout.
    """

    name: str
    columns: tuple[Column, ...]
    relations: tuple[Callable[[], DuckDBPyRelation], ...]
    file: File | None = None
    layout: Layout | None = None

    def read_text(
        self,
        columns: Sequence[Column],
        expanded_lists: Collection[ListKey] = (),
        max_record_count: int | None = None,
    ) -> pd.DataFrame:
        """Reads columns as trimmed text, with "" for missing values.

        Args:
            columns: The columns to read.
            expanded_lists: The lists that give a row for each element.
            max_record_count: Reads only the first records, if given.

        Returns:
            str [row_count, len(columns)], with columns labelled by position. The index is that of
            each row's record.

        Raises:
            UserError: If a record is malformed or too long.
        """

        def fetch_cells(relation: DuckDBPyRelation) -> "pa.Table":
            limited = relation.limit(max_record_count) if max_record_count else relation
            return _fetch_trimmed(select_text(limited, columns, expanded_lists))

        table = self.run_query(fetch_cells)
        cells: pd.DataFrame = table.to_pandas()
        if expanded_lists:
            cells = cells.set_index("record")
        if self.layout is None or self.layout.kind == "parquet":  # The parser checks text files.
            sizes = map(pc.binary_length, table.columns[: len(columns)])
            is_too_long = pc.greater(functools.reduce(pc.add, sizes), MAX_ROW_BYTES)
            if (row := pc.index(is_too_long, True).as_py()) >= 0:
                raise UserError(f"{self.locate(cells.index[row])}: {_ROW_TOO_LONG}.")
        return cells.set_axis(range(len(columns)), axis=1)

    def run_query(self, query: Callable[[DuckDBPyRelation], _Result]) -> _Result:
        """Returns `query`'s result on the first of `relations` that parses.

        Raises:
            UserError: With the first relation's error, if none parses.
        """
        reports = []
        for create_relation in self.relations:
            try:
                return query(create_relation())
            except (duckdb.Error, OSError) as error:  # Arrow reports DuckDB's errors as OSError.
                reports.append(str(error))
            except UnicodeError:
                reports.append("Invalid unicode")
        raise UserError(self._explain_error(reports[0]))

    def locate(self, record_index: int) -> str:
        """Returns "name, row N". Only an error pays for this second pass over a text file."""
        file, layout = self.file, self.layout
        if not (file and layout and layout.kind in ("csv", "json_lines")):
            return f"{self.name}, row {record_index + 1}"
        csv.field_size_limit(max(MAX_ROW_BYTES, csv.field_size_limit()))
        with file.open_text() as text:
            rows: Iterator[str] = iter(text)
            if layout.kind == "csv":
                rows = map("x".join, csv.reader(text, delimiter=layout.separator[0]))
            # DuckDB skips blank lines, so they have a row number but no record index.
            numbers = (
                number
                for number, row in enumerate(rows, 1)
                if row.strip() and number > layout.skipped_line_count
            )
            fallback = layout.skipped_line_count + record_index + 1
            number = next(itertools.islice(numbers, record_index, None), fallback)
        return f"{self.name}, row {number}"

    def _explain_error(self, report: str) -> str:
        """Reduces DuckDB's report to the row and the cause."""
        if record := re.search(rf"in record (\d+): {UNEQUAL_LISTS}", report):
            return f"{self.locate(int(record[1]) - 1)}: {UNEQUAL_LISTS}."
        if self.file and self.layout and self.layout.kind == "json_lines":
            # DuckDB's line numbers for JSON are approximate.
            with self.file.open_text() as text:
                for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_BYTES), ""), 1):
                    if line.strip() and not is_json(line):
                        cause = _ROW_TOO_LONG if len(line) == MAX_ROW_BYTES else _NOT_AN_OBJECT
                        return f"{self.name}, row {number}: {cause}."
                    if re.search("[\udc80-\udcff]", line):
                        return f"{self.name}, row {number}: {_NOT_UTF8}."
        row = re.search(r"(?:CSV Error on Line:|in record/value) (\d+)", report)
        location = f"{self.name}, row {row[1]}" if row else self.name
        if widths := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", report):
            return f"{location}: {widths[2]} cells, where the header has {widths[1]}."
        causes = [cause for text, cause in _CAUSES_BY_DUCKDB_TEXT.items() if text in report]
        cause = causes[0] if causes else f"cannot be read ({report.splitlines()[0][:200]})"
        return f"{location}: {cause}."


class Parser(contextlib.ExitStack):
    """A DuckDB connection and its temporary files. Its tables are valid until it is closed."""

    def __init__(self) -> None:
        super().__init__()
        config: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "arrow_large_buffer_size": True,
        }
        self._database = self.enter_context(duckdb.connect(config=config))
        # In Jupyter without ipywidgets, DuckDB has no progress bar and rejects this setting.
        with contextlib.suppress(duckdb.InvalidInputException):
            self._database.execute("SET enable_progress_bar = false")

    def open_frame(self, name: str, frame: Any) -> RawTable:
        """Opens a pandas, Polars or Arrow table, which messages call `name`."""
        table = convert_to_arrow(frame)
        if not table.num_columns:
            return RawTable(name, (), ())
        renamed = table.rename_columns([f"c{index}" for index in range(table.num_columns)])
        raw_table = RawTable(name, (), (lambda: self._database.from_arrow(renamed),))
        return _add_typed_columns(raw_table, table.column_names)

    def open_file(self, file: File, layout: Layout, *, splits_sequences: bool) -> RawTable:
        """Opens a file.

        Args:
            file: The file.
            layout: How to parse it.
            splits_sequences: Whether RecBole's `_seq` columns are lists.

        Raises:
            UserError: If the file is damaged.
        """
        # A CSV file's header gives its columns, so it is copied only if it is then read.
        get_path = functools.cache(lambda: self._stage(file, is_text=layout.kind != "parquet"))
        table = RawTable(file.name, (), (), file, layout)
        if layout.kind == "parquet":
            parquet = functools.partial(
                self._database.read_parquet, get_path(), hive_partitioning=False
            )
            return _add_typed_columns(dataclasses.replace(table, relations=(parquet,)))
        if layout.kind in ("json_lines", "json_values"):
            json_format = "newline_delimited" if layout.kind == "json_lines" else "auto"
            query = (
                f"SELECT json FROM read_json_objects({quote_string(get_path())}, "
                f"format = '{json_format}', hive_partitioning = false)"
            )
            objects = functools.partial(self._database.sql, query)
            return _add_json_columns(dataclasses.replace(table, relations=(objects,)))

        relations = tuple(
            functools.partial(self._read_csv, get_path, layout, dialect)
            for dialect in _list_quoting_dialects(layout)
        )
        table = dataclasses.replace(table, relations=relations)
        columns = []
        for index, name in enumerate(layout.names):
            if splits_sequences and name.endswith((":token_seq", ":float_seq")):
                words = f"to_json(string_split_regex(trim(c{index}), ' +'))"
                columns.append(Column(name, words, (None,)))
            elif name in layout.nested_names:
                columns += _discover_fields(table, name, _parse_nested_text(f"c{index}"))
            else:
                columns.append(Column(name, f"c{index}"))
        return dataclasses.replace(table, columns=tuple(columns))

    def _read_csv(
        self, get_path: Callable[[], str], layout: Layout, dialect: _Dialect
    ) -> DuckDBPyRelation:
        is_adjacency_list = layout.kind == "adjacency_lists"
        names = ["line"] if is_adjacency_list else [f"c{n}" for n in range(len(layout.names))]
        # DuckDB's own detection may skip every row before a malformed one, so it is disabled.
        relation = self._database.read_csv(
            get_path(),
            auto_detect=False,
            header=False,
            skiprows=layout.skipped_line_count,
            sep=layout.separator or "\t",
            quotechar=dialect.quote,
            escapechar=dialect.escape,
            columns=dict.fromkeys(names, "VARCHAR"),
            hive_partitioning=False,
        )
        if is_adjacency_list:
            words = relation.project("string_split_regex(trim(line), ' +') AS words")
            positions = "unnest(range(1, len(words)))::VARCHAR"
            return words.project(f"words[1] AS c0, unnest(words[2:]) AS c1, {positions} AS c2")
        if dialect.rejects_merged_rows:
            text = f"concat({', '.join(names)})"
            tab_count = f"len(string_split({text}, chr(9))) - 1"
            is_merged = f"contains({text}, chr(10)) AND {tab_count} >= {len(names) - 1}"
            return relation.filter(f"if({is_merged}, error('unterminated quote'), true)")
        return relation

    def _stage(self, file: File, *, is_text: bool) -> str:
        """Returns the path of a plain file: unpacked, in UTF-8, and with one kind of line end."""
        if not is_text and file.name.endswith(".parquet") and not file.member:
            return glob.escape(str(file.path.resolve()))
        path = Path(self.enter_context(tempfile.TemporaryDirectory()), "table")
        with path.open("wb") as copy:
            for chunk in file.read_chunks(is_text=is_text):
                # DuckDB takes a line of spaces for a row with too few cells.
                may_have_blank_line = is_text and b" \n" in chunk and b'"' not in chunk
                copy.write(re.sub(rb"\n +(?=\n)", b"\n", chunk) if may_have_blank_line else chunk)
        return glob.escape(str(path))


def _list_quoting_dialects(layout: Layout) -> list[_Dialect]:
    """Returns the dialects to try, in order."""
    standard, backslash, unquoted = _Dialect('"', '"'), _Dialect('"', "\\"), _Dialect("", "")
    if layout.separator == "::":
        return [unquoted]
    if layout.separator == "\t" and not layout.has_quoted_header:
        # In plain TSV a quotation mark is an ordinary character, and two of them may be rows apart.
        return [standard._replace(rejects_merged_rows=True), unquoted, standard, backslash]
    return [standard, backslash]


def _parse_nested_text(cell: str) -> str:
    """Returns SQL that converts a cell's JSON, or a list as Python prints it, to JSON."""
    parsed = f"coalesce(TRY_CAST({cell} AS JSON), to_json(TRY_CAST({cell} AS VARCHAR[])))"
    return f"coalesce(if({cell}[1] IN ('[', '{{'), {parsed}, NULL), to_json({cell}))"


def _discover_fields(table: RawTable, name: str, expression: str) -> list[Column]:
    aggregate = f"json_group_structure({expression})"
    structure = table.run_query(lambda relation: relation.aggregate(aggregate).fetchall())[0][0]
    return list_fields(name, expression, structure)


def _add_typed_columns(table: RawTable, names: Sequence[str] = ()) -> RawTable:
    """Lists the columns of Parquet or Arrow data, whose relation may rename them from `names`."""
    sql_names, types = table.run_query(lambda relation: (relation.columns, relation.types))
    columns = []
    for name, sql_name, sql_type in zip(names or sql_names, sql_names, types, strict=True):
        expression = '"' + sql_name.replace('"', '""') + '"'
        if not re.search(r"^(STRUCT|MAP|JSON)\b|\]$", str(sql_type)):
            max_exact_integer = _MAX_EXACT_INTEGERS.get(sql_type.id)
            columns.append(Column(name, expression, max_exact_integer=max_exact_integer))
        elif re.fullmatch(r"(?!JSON)[\w ]+\[\d*\]", str(sql_type)):
            columns.append(Column(name, f"to_json({expression})", (None,)))
        else:
            columns += _discover_fields(table, name, f"to_json({expression})")
    return dataclasses.replace(table, columns=tuple(columns))


def _add_json_columns(table: RawTable) -> RawTable:
    """Lists the fields of all of a JSON file's records, and validates each record."""
    checks = {
        _ROW_TOO_LONG: f"strlen(json) > {MAX_ROW_BYTES}",
        _NOT_AN_OBJECT: "json NOT LIKE '{%'",
    }
    aggregates = ", ".join(
        ["json_group_structure(json)", *map("bool_or({})".format, checks.values())]
    )
    structure, *failures = table.run_query(lambda rows: rows.aggregate(aggregates).fetchall())[0]
    for cause, condition in itertools.compress(checks.items(), failures):
        numbered = table.relations[0]().project("json, row_number() OVER () - 1 AS record")
        record_index = numbered.filter(condition).min("record").fetchall()[0][0]
        raise UserError(f"{table.locate(record_index)}: {cause}.")
    if structure is None:
        raise UserError(f"{table.name}: the file is empty.")
    if not (columns := list_fields("", "json", structure)):
        raise UserError(f"{table.name}: its objects are empty or nested too deeply.")
    return dataclasses.replace(table, columns=tuple(columns))


def _fetch_trimmed(relation: DuckDBPyRelation) -> "pa.Table":
    reader = relation.to_arrow_reader(_BATCH_ROW_COUNT)
    batches = [
        pa.record_batch([*map(_copy_trimmed, batch.columns)], schema=reader.schema)
        for batch in reader
    ]
    return pa.Table.from_batches(batches, reader.schema)


def _copy_trimmed(array: "pa.Array[Any]") -> "pa.Array[Any]":
    """Copies into Arrow's memory, which unlike DuckDB's returns to the system."""
    if pa.types.is_large_string(array.type):
        # Trimming is slow, and visible ASCII needs none. As int8, other UTF-8 bytes are negative.
        text_bytes = np.frombuffer(array.buffers()[2] or b"", np.int8)
        if text_bytes.min(initial=127) <= ord(" "):
            return pc.utf8_trim_whitespace(array)
    return array.copy_to(pa.default_cpu_memory_manager())
