"""The product as a JAX primitive, with its rules and its lowering."""
