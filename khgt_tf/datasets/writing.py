"""Writes CSV files atomically, with spreadsheet formulas escaped."""

import gzip
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from khgt_tf.common.errors import UserError

# A spreadsheet runs such a cell as a formula, unless an apostrophe stands before it.
FORMULA = r"'*[=+\-@\t\r]"
_GZIP_LEVEL = 3  # Arrow's level of 9 takes several times as long as formatting the rows.
_NUMBER = r"[+\-]?\d+(\.\d+)?"


def write_csv(frames: Iterable[pd.DataFrame], path: Path) -> None:
    """Writes frames as one CSV file, atomically and with formulas escaped.

    Args:
        frames: Batches of rows, all with the same columns.
        path: The file to write. A symbolic link is followed, and the suffix .gz compresses.

    Raises:
        UserError: If `path` exists and is not a regular file.
    """
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not a file.")  # Renaming over a device would replace it.
    path = path.resolve()
    partial = path.with_name(f".{os.getpid()}.{path.name}")
    is_gzip = path.suffix == ".gz"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with pa.output_stream(partial, compression=None if is_gzip else "detect") as stream:
            for index, frame in enumerate(frames):
                data = frame.apply(escape_formulas).to_csv(index=False, header=index == 0).encode()
                stream.write(gzip.compress(data, _GZIP_LEVEL, mtime=0) if is_gzip else data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def escape_formulas(column: "pd.Series[Any]") -> "pd.Series[Any]":
    """Returns `column` with an apostrophe before each cell that a spreadsheet would evaluate."""
    if pd.api.types.is_numeric_dtype(column):
        return column
    if isinstance(column.dtype, pd.CategoricalDtype):
        categories = escape_formulas(column.cat.categories.to_series())
        return column.cat.rename_categories(list(categories))
    text = column.astype(str)
    return text.mask(text.str.match(FORMULA) & ~text.str.fullmatch(_NUMBER), "'" + text)
