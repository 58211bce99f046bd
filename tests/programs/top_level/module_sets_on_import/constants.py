import numpy as np

WIDTH = 2
np.set_printoptions(precision=1)
