"""A clock for `tune` that says what a test wants."""


def clock_that_favours(words, share):
    """Every candidate takes 800 us, but one whose name has `words` only that share of it."""

    def clock(call, calls):
        return [800 * (share if words in call.__self__.name else 1)] * calls

    return clock
