"""Access to the public datasets under $JAXSYN_DATA."""

import functools
import json
import os
from pathlib import Path


def get_public_data_path(relative_path):
    """Returns `relative_path` under $JAXSYN_DATA, or exits if that variable is not set."""
    if "JAXSYN_DATA" not in os.environ:
        raise SystemExit(f"set JAXSYN_DATA to a directory that contains {relative_path}")
    return Path(os.environ["JAXSYN_DATA"]) / relative_path


@functools.cache
def read_xsum_rows():
    """Returns the XSum sample's rows, with the keys `document` and `summary`."""
    return [json.loads(line) for line in get_public_data_path("xsum/test.jsonl").read_text().splitlines()]
