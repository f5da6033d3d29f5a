"""Reading what programs print: lines, rank tags, results, exceptions and exits. No I/O."""
