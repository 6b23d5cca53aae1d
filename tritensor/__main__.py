"""`python -m tritensor`, which is the `tritensor` command."""

from tritensor.perf.cli import main

if __name__ == "__main__":
    main(prog_name="tritensor")
