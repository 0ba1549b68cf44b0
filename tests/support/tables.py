"""Writes Parquet and Arrow files with pyarrow. A table is given as anything that pyarrow.table() takes."""

import pyarrow as pa
import pyarrow.parquet as pq

from support.installing import lacks
from support.programs import BUILD

ARROW_MODULE = "lib/lmsuite-arrow.so"


def needs_module():
    if not (BUILD / ARROW_MODULE).exists():
        lacks(f"{ARROW_MODULE}: run scripts/setup.sh")


def write_parquet(path, table, rows=None, **options):
    """`rows` go into each row group or record batch, here and below."""
    pq.write_table(pa.table(table), path, row_group_size=rows, **options)


def write_arrow(new, path, table, rows, options):
    table = pa.table(table)
    with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)


def write_arrow_file(path, table, rows=None, **options):
    write_arrow(pa.ipc.new_file, path, table, rows, options)


def write_arrow_stream(path, table, rows=None, **options):
    write_arrow(pa.ipc.new_stream, path, table, rows, options)


WRITERS = {"Parquet": write_parquet, "Arrow file": write_arrow_file, "Arrow stream": write_arrow_stream}
