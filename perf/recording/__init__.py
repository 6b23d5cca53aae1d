"""`record`: the moves that a script makes, as workloads."""
