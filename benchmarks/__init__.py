"""The benchmarks and the one-command GPU run. docs/performance.md has the commands."""
