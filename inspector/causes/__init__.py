"""Why a call missed a cache: one comparison of values, for every compiler and for logs."""
