"""A user's pipeline that ends in WritePacked. Arguments: the output, its options as JSON, and Beam's flags."""

import json
import sys
import time
from pathlib import Path

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from featpack.transforms import WritePacked

BLOCKS, BLOCK_ROWS = 8, 5000


def block_rows(block, hold=None):
    """While the folder `hold` has a file `closed`, a bundle stops there with most of a block already staged."""
    for row in range(block * BLOCK_ROWS, (block + 1) * BLOCK_ROWS):
        if hold and row % BLOCK_ROWS == BLOCK_ROWS - 1 and Path(hold, "closed").exists():
            Path(hold, f"held-{block}").touch()
            while Path(hold, "closed").exists():
                time.sleep(0.05)
        yield {"id": row, "label": row % 3, "embedding": [row % 97 / 7, row % 13 / 3], "price": row / 11}


def main():
    output, options, *flags = (word for word in sys.argv[1:] if word != "--json")
    with beam.Pipeline(options=PipelineOptions(flags)) as pipeline:
        rows = pipeline | beam.Create(range(BLOCKS)) | beam.FlatMap(block_rows, f"{output}.hold")
        _ = rows | WritePacked(output, **json.loads(options))
    print(json.dumps({"status": 0}))


if __name__ == "__main__":
    main()
