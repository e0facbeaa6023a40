"""The products of tokens with the matrices of the experts that each has chosen."""
