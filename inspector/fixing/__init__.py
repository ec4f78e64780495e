"""Running a script or a cell again and again, for `inspector fix` and `%%inspect --fix`."""
