"""Arrow's arrays as the stages use them: numbers in NumPy, and text as dictionaries."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def numbers(column: pa.Array, null_as: int) -> NDArray[Any]:
    """Returns the column as a NumPy array, without a copy unless it has NULLs."""
    values: NDArray[Any] = (column.fill_null(null_as) if column.null_count else column).to_numpy()
    return values


def take(column: pa.Array, rows: pa.Array) -> pa.Array:
    """Takes these rows. A dictionary keeps only the texts in use, as Parquet stores it whole."""
    if column.null_count == len(column):
        return pa.nulls(len(rows), column.type)
    taken = column.take(rows)
    if not pa.types.is_dictionary(column.type):
        return taken
    used = taken.indices.dictionary_encode()
    texts = column.dictionary.take(used.dictionary)
    return pa.DictionaryArray.from_arrays(used.indices, texts, safe=False)


def whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def without_unused_texts(rows: pa.Table) -> pa.Table:
    """Drops the texts that a filter has left in the dictionaries, but in no row."""
    every = pa.array(np.arange(len(rows)))
    return pa.table([take(whole(column), every) for column in rows.columns], schema=rows.schema)
