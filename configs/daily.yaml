# New rows under the fit that basic.yaml made, with gates against drift.

input: data/users-today
output: out/users-daily
id: user_id
fit: out/users        # no pass 1: a model trained on that output reads these bytes alike
append: true          # add to the output if there is one
run_name: 2026-01-31  # appending under this name again replaces these rows

max_clipped: 0.2      # exit 4 and publish nothing if a feature clips more of its values
max_error: 0.1        # or has a larger squared error over variance
on_bad_row: skip      # send bad rows to a rejects file,
max_bad_share: 0.001  # up to this share
