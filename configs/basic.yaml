# featpack run configs/basic.yaml
# Every key is also a flag, and a flag wins. Paths are relative to the folder that you run in.

input: data/users     # a file, a folder, a glob, or a list of them
output: out/users
id: user_id           # lets the reader look rows up by id
label: churned        # its classes get mean features in the statistics; it never affects the codes
bits: 4               # 1, 2, 4 or 8 for each float column; the other columns pass through
