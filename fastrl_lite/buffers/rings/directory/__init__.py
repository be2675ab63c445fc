"""A ring in a directory, which any number of processes on one machine share. Shared memory is such a directory too."""
