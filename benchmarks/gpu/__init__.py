"""The towers on a GPU: checks against float64, and the speed of a step. It needs only torch and Triton."""
