"""The benchmarks and the one-command GPU run. README.md here has the commands."""
