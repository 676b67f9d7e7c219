# A byte budget instead of a width. featpack picks each column's scheme and bits.

input: data/users
output: out/users-small
id: user_id
bytes_per_row: 8      # or `target_error: 0.01` for the fewest bytes that reach 1%
columns:
  score: {weight: 10} # its error counts ten times
