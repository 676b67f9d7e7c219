"""What the whole job is compared with. Each runs as `python peers.py NAME INPUT OUTPUT`, in a process of its own."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def floor(files: list[Path], output: Path) -> None:
    """pyarrow reads the input twice on two threads, and does nothing else."""
    one_read(files, output)
    one_read(files, output)


def one_read(files: list[Path], _: Path) -> None:
    """pyarrow reads the input on two threads."""

    def read(part: tuple[Path, int]) -> None:
        reader = pq.ParquetFile(part[0], buffer_size=2**16, pre_buffer=False)
        for _ in reader.iter_batches(16_384, [part[1]], use_threads=False):
            pass

    groups = [(path, group) for path in files for group in range(pq.read_metadata(path).num_row_groups)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(read, groups))


def _matrix(column: Any) -> np.ndarray:
    return column.flatten().to_numpy().reshape(len(column), -1)


def faiss_script(files: list[Path], output: Path) -> None:
    """All rows in memory, a min/max range per feature, 4 bits."""
    import faiss

    table = pq.read_table(files)
    x = np.concatenate([_matrix(chunk) for chunk in table["x"].chunks])
    quantizer = faiss.ScalarQuantizer(x.shape[1], faiss.ScalarQuantizer.QT_4bit)
    quantizer.train(x)
    np.savez(output / "codes.npz", codes=quantizer.compute_codes(x), ids=table["id"].to_numpy())


def _batches(path: Path) -> Iterator[pa.RecordBatch]:
    yield from pq.ParquetFile(path).iter_batches(4096, columns=["x"])


def _two_processes() -> Any:
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    options = PipelineOptions([], direct_num_workers=2, direct_running_mode="multi_processing", save_main_session=True)
    return beam.Pipeline(FnApiRunner(), options)


def gigl_encode(x: np.ndarray, low: float, high: float) -> np.ndarray:
    """GiGL's rule at 4 bits, in NumPy."""
    codes = np.rint((x.clip(low, high) - low) / (high - low) * 15).astype(np.uint8)
    return codes[:, 0::2] << 4 | codes[:, 1::2]


def gigl_method(files: list[Path], output: Path) -> None:
    """GiGL's method, written out again: Beam's approximate quantiles of all values, then the rule. Writes nothing."""
    import apache_beam as beam
    from apache_beam.transforms.stats import ApproximateQuantiles

    with _two_processes() as pipeline:
        rows = pipeline | beam.Create(files) | beam.FlatMap(_batches) | beam.Map(lambda batch: _matrix(batch["x"]))
        values = rows | beam.Map(lambda x: x.reshape(-1).tolist())
        quantiles = beam.pvalue.AsSingleton(values | ApproximateQuantiles.Globally(1000, input_batched=True))
        again = pipeline | "Again" >> beam.Create(files) | "Read" >> beam.FlatMap(_batches)
        _ = again | beam.Map(lambda batch, q: len(gigl_encode(_matrix(batch["x"]), q[5], q[994])), quantiles)


def tensorflow_transform(files: list[Path], output: Path) -> None:
    """Per-feature quantiles, then scaling to 4-bit codes. Writes no rows."""
    import apache_beam as beam
    import tensorflow as tf
    import tensorflow_transform as tft
    import tensorflow_transform.beam as tft_beam
    from tfx_bsl.tfxio import tensor_adapter, tensor_representation_util

    first = next(_batches(files[0]))
    width = len(first["x"][0])
    schema = tft.DatasetMetadata.from_feature_spec({"x": tf.io.FixedLenFeature([width], tf.float32)}).schema
    representations = tensor_representation_util.InferTensorRepresentationsFromSchema(schema)

    def preprocess(inputs: dict[str, Any]) -> dict[str, Any]:
        edges = tft.quantiles(inputs["x"], 200, 0.005, reduce_instance_dims=False)
        low, high = edges[:, 0], edges[:, -1]
        return {
            "codes": tf.cast(tf.round((tf.clip_by_value(inputs["x"], low, high) - low) / (high - low) * 15), tf.int64)
        }

    with _two_processes() as pipeline, tft_beam.Context(temp_dir=str(output)):
        config = tensor_adapter.TensorAdapterConfig(first.schema, representations)
        rows = pipeline | beam.Create(files) | beam.FlatMap(_batches)
        fitted = (rows, config) | tft_beam.AnalyzeDataset(preprocess)
        again = pipeline | "Again" >> beam.Create(files) | "Read" >> beam.FlatMap(_batches)
        _ = ((again, config), fitted) | tft_beam.TransformDataset(output_record_batches=True)


if __name__ == "__main__":
    name, source, target = sys.argv[1:]
    Path(target).mkdir(parents=True, exist_ok=True)
    globals()[name](sorted(Path(source).iterdir()), Path(target))
