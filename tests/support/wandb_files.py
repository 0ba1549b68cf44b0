"""Reads back the files that wandb's own client writes offline."""

import json
import struct
from types import SimpleNamespace

from wandb.proto.wandb_internal_pb2 import Record

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


def records_in(path):
    """The file is a LevelDB log: blocks of 32 KiB, in which a record is one whole fragment (1) or ends with a 4."""
    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4) and at <= len(data):
            yield Record.FromString(pieces)
            pieces = b""


def values_of(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def read_segment(path):
    records = list(records_in(path))

    def of_kind(kind):
        return [getattr(record, kind) for record in records if record.HasField(kind)]

    (run,) = of_kind("run")
    config = values_of(item for part in (run.config, *of_kind("config")) for item in part.update)
    rows = [values_of(history.item) for history in of_kind("history")]
    return SimpleNamespace(
        run=run,
        config=config,
        rows=[{key: row[key] for key in row if key not in ("_timestamp", "_runtime")} for row in rows],
        summary=values_of(item for summary in of_kind("summary") for item in summary.update),
        exit_codes=[record.exit_code for record in of_kind("exit")],
        kinds={record.WhichOneof("record_type") for record in records},
    )


def segments(folder):
    """Each session of the client, the earliest first."""
    found = map(read_segment, folder.glob("wandb/offline-run-*/*.wandb"))
    return sorted(found, key=lambda segment: segment.run.start_time.ToNanoseconds())
