"""The gated delta rule, which is one equation in a graph.

Its state is a matrix that maps keys to values. For each token in turn,

    state = exp(decay) * state
    write = strength * (value - key @ state)
    state = state + outer(key, write)
    output = query @ state

So a token whose decay and strength are 0 leaves the state as it is.
"""
