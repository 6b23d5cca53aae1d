"""What a call is planned in: forms, walks, tasks and regions. It uses the standard library alone."""
