"""`python -m jax_mma`, which is `jax-mma`."""

from jax_mma.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
