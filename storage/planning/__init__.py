"""Before the job starts: pin the input, reuse earlier outputs, divide the work and save the plan."""
