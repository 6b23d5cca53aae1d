"""`python -m tritensor.perf`, for a checkout that is not installed."""

from tritensor.perf.cli import main

main()
