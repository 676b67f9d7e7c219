"""Writing an output from rows that a program holds: `pack`, and the parts of `WritePacked` that need no Beam."""
