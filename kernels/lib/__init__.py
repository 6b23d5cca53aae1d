"""What the patterns and the tasks share."""
