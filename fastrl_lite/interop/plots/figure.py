"""A matplotlib figure that needs no pyplot, which wants a display and keeps its figures.

This module imports matplotlib, so import it only after `require`.
"""

import io

import matplotlib.figure


class Figure(matplotlib.figure.Figure):
    def _repr_png_(self) -> bytes:
        """A notebook knows how to show a plain figure only once pyplot has made one."""
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()
