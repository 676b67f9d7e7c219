# Several tables in one job and under one manifest. Keys outside `tables` are their defaults.

output: out/graph
bits: 4
tables:
  paper:
    input: data/papers
    id: id
    label: topic
    sparse: [words]   # indices stay exact and values are quantized
  author:
    input: data/authors
    id: id
    bits: 8
  cites:              # edges need no features
    input: data/cites
    src: citing
    dst: cited
    src_table: paper
    dst_table: paper
  writes:
    input: data/writes
    src: author
    dst: paper
    src_table: author
    dst_table: paper
