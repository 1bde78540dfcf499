"""What the commands share: a job's folder, its record, and the start of its processes."""
