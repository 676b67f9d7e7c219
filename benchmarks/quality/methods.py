"""The methods that are compared, by name."""

from collections.abc import Callable, Iterator
from functools import partial

import gguf
import numpy as np

from featpack.quantization import fit
from featpack.quantization.base.serialization import to_bytes

from .datasets import Data
from .faiss_models import faiss_model, product_index, rabitq_model, residual_index, scalar_index
from .measure import Model, SearchIndex
from .search_indexes import rabitqlib_index, turbovec_index

Method = tuple[str, Callable[[], Model | SearchIndex]]
PRODUCT_TRAINING_ROWS = 30_000
MIN_INDEX_WIDTH = 64  # rabitqlib's limit.


def featpack_model(scheme: str, data: Data, **options: object) -> Model:
    codec = fit(data.train, scheme, **options)
    return Model(codec.encode, codec.decode, len(to_bytes(codec.to_plain())))


def featpack_method(scheme: str, data: Data, size: int) -> Method:
    """A scheme that is told the units of the error, as the peers are."""
    columns = {"x": {"one_scale": bool((data.deviation == data.deviation[0]).all())}}
    return f"featpack {scheme}", partial(featpack_model, scheme, data, bytes_per_row=size, columns=columns)


def gguf_model(kind: gguf.GGMLQuantizationType, data: Data) -> Model:
    padding = -data.width % gguf.GGML_QUANT_SIZES[kind][0]
    return Model(
        lambda x: gguf.quantize(np.pad(x / data.deviation, ((0, 0), (0, padding))), kind),
        lambda codes: gguf.dequantize(codes, kind)[:, : data.width] * data.deviation,
        0,
    )


def methods_of_size(data: Data, size: int, thorough: bool) -> Iterator[Method]:
    """The methods that can fill any number of bytes. `featpack auto` is given nothing but that number."""
    for scheme in ("means", "pca", "trellis"):
        yield featpack_method(scheme, data, size)
    yield "featpack auto", partial(featpack_model, "auto", data, bytes_per_row=size)
    rows = None if thorough else PRODUCT_TRAINING_ROWS
    yield "faiss PQ", partial(faiss_model, partial(product_index, size, False), data, size, rows=rows)
    yield "faiss OPQ", partial(faiss_model, partial(product_index, size, True), data, size, rows=rows)
    yield "faiss residual", partial(faiss_model, partial(residual_index, size, thorough), data)


def methods_of_bits(data: Data, bits: int) -> Iterator[Method]:
    """The methods that take this many bits a feature, and perhaps a few bytes more."""
    yield "featpack clip", partial(featpack_model, "clip", data, bits=bits)
    yield "gigl", partial(featpack_model, "gigl", data, bits=bits)
    yield "faiss scalar eden", partial(faiss_model, partial(scalar_index, f"QT_{bits}bit_eden"), data, whiten=True)
    yield "faiss RaBitQ", partial(rabitq_model, bits, data)
    if bits >= 4:
        yield "faiss scalar optim", partial(faiss_model, partial(scalar_index, f"QT_{bits}bit"), data)
        yield f"gguf Q{bits}_0", partial(gguf_model, gguf.GGMLQuantizationType[f"Q{bits}_0"], data)
    if data.is_embedding and data.width >= MIN_INDEX_WIDTH:
        yield "rabitqlib", partial(rabitqlib_index, bits, data)
        if bits in (2, 4):
            yield "turbovec", partial(turbovec_index, bits, data)
