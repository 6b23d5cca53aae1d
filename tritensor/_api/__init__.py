"""The public functions. Each call goes straight to memory, unless torch needs to see it as an operator."""
