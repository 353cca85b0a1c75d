"""One reader for each `quant_method`. `foreign.Format` says what a reader provides."""
