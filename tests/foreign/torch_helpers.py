import numpy as np


def close(ours, theirs, tol=1e-4):
    np.testing.assert_allclose(ours, theirs.detach().numpy(), tol, tol)
