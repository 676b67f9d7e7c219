"""Files in formats that featpack does not read. Naming them keeps anyone from reading one as headerless binary."""

import re

_AS_ARRAY = "Load it, and save the matrix with numpy.save."
_AS_TABLE = "Export the table as Parquet."
_UNPACK = "Unpack it."
_FORMATS = [
    (rb"\x89HDF\r\n\x1a\n", "an HDF5 file", _AS_ARRAY),
    (rb"(?s)\x80[\x04\x05]\x95....\0\0\0\0|\x80[\x02\x03](c[a-z_]{4}|\x8a\nl|[]}]q\0)", "a pickle", _AS_ARRAY),
    (rb"GGUF[\x01-\x09]\0\0\0", "a GGUF file", _AS_ARRAY),
    (rb"(?s)Ix[FM][2Ip]..\0\0", "a faiss index", "Save the matrix of its reconstruct_n with numpy.save."),
    (rb"MATLAB \d", "a MATLAB file", _AS_ARRAY),
    (rb"\xba\x16\x4f\x2f[\x0b\x0c]\0\0\0", "a fastText model", "Give its .vec file."),
    (rb"(?s)\d+ \d+\n[^ \n]+ .*[\0-\x08\x80-\xff]", "a binary word2vec file", "Save it as text, with binary=False."),
    (rb"Obj\x01.{1,3}avro\.", "an Avro file", _AS_TABLE),
    (rb"ORC[\n\x11]", "an ORC file", _AS_TABLE),
    (rb"SQLite format 3\0", "an SQLite database", _AS_TABLE),
    (rb"(?s).{8}DUCK..\0\0", "a DuckDB database", _AS_TABLE),
    (rb"<stata_dta>", "a Stata file", _AS_TABLE),
    (rb"\xd0\xcf\x11\xe0\xa1\xb1", "an Excel workbook", "Save the sheet as CSV."),
    (rb"\xfd7zXZ\0", "compressed with xz", _UNPACK),
    (rb"7z\xbc\xaf\x27\x1c", "a 7-Zip archive", _UNPACK),
    (rb"version https://git-lfs", "a Git LFS pointer", "Fetch the data with git lfs pull."),
]


def foreign_format(head: bytes) -> str | None:
    """What a file with these first bytes is, and what to do about it. None if they are not known."""
    for sign, name, advice in _FORMATS:
        if re.match(sign, head):
            return f"it is {name}, which featpack does not read. {advice}"
    return None
