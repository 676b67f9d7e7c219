# Choosing the features, and treating some of them apart.

input: data/users/*.parquet
output: out/users-tuned
id: user_id

# The model's order. Integers and booleans are features only when named.
features: [age, score, clicks, latitude, longitude, "emb_*"]
keep: [country]               # pass through only this, beside the id
raw: [latitude, longitude]    # stay float32, in their place in the matrix
log_scale: [clicks]           # heavy-tailed counts
nullable: [age]               # may be missing in later data, though it is not now

bits: 4
columns:                      # by name or glob; a later entry overrides an earlier one
  age: {bits: 8, range: minmax}
  score: {range: [0, 1]}
  clicks: {bits: 8}
  "emb_*": {bits: 2, percentiles: [1, 99]}

format: parquet               # the default, arrow, can be memory-mapped as it is
