"""What the two passes do to a unit of work, free of Beam. `transforms` runs them as a Beam job."""
