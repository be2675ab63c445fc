"""Local Minari datasets: `export` writes one, and `source` reads one as rows."""
