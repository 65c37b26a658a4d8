from serrate.kernels.reference import *  # noqa: F403
