import sys

# An installed numba-cuda would put itself in the place of `numba.cuda`.
sys.meta_path[:] = [each for each in sys.meta_path if type(each).__name__ != "NumbaCudaFinder"]
