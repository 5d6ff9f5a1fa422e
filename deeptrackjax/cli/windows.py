"""Tk windows: one for dragging boxes, and the live preview."""

from typing import Protocol

import numpy as np
from PIL import Image

from deeptrackjax.core.errors import InputError

MAX_SCREEN_FRACTION = 0.85
MIN_DRAG_PIXELS = 3  # On the screen. A shorter drag is a click.
POINT_RADIUS = 4


class NoDisplayError(InputError):
    """No window can be opened, because there is no display or no tkinter."""


class _MouseEvent(Protocol):
    """The pointer's position on the canvas."""

    x: int
    y: int


class Window:
    """Shows images, scaled down to fit the screen. Escape, q and the close button set `is_dismissed`."""

    def __init__(self, title: str, image_shape: tuple[int, ...]) -> None:
        try:
            import tkinter
        except ImportError as error:
            raise NoDisplayError("this Python has no tkinter to open a window with") from error
        try:
            self.root = tkinter.Tk()
        except tkinter.TclError as error:
            raise NoDisplayError("there is no display to open a window on") from error
        self.root.title(title)
        height, width = image_shape[:2]
        full_screen_scale = min(
            self.root.winfo_screenwidth() / width, self.root.winfo_screenheight() / height
        )
        self.scale = min(MAX_SCREEN_FRACTION * full_screen_scale, 1)
        self._size = max(round(width * self.scale), 1), max(round(height * self.scale), 1)
        self.canvas = tkinter.Canvas(
            self.root, width=self._size[0], height=self._size[1], highlightthickness=0
        )
        self.canvas.pack()
        self._image_item = self.canvas.create_image(0, 0, anchor="nw")
        self.is_dismissed = False
        self.root.protocol("WM_DELETE_WINDOW", self._dismiss_window)
        for key in "<Escape>", "q":
            self.root.bind(key, self._dismiss_window)

    def show_image(self, pixels: np.ndarray) -> None:
        """Displays `pixels`, and processes any pending key and mouse events."""
        from PIL import ImageTk

        image = Image.fromarray(pixels).resize(self._size, Image.Resampling.BILINEAR)
        self._photo_image = ImageTk.PhotoImage(image)  # Tk does not keep a reference.
        self.canvas.itemconfigure(self._image_item, image=self._photo_image)
        self.root.update()

    def close(self) -> None:
        """Destroys the window."""
        self.root.destroy()

    def _dismiss_window(self, _: object = None) -> None:
        self.is_dismissed = True
        self.root.quit()


def pick_boxes(pixels: np.ndarray, subject: str, allow_points: bool = False) -> list[tuple[float, ...]]:
    """Returns the boxes that the user drags on a frame, or an empty list if they cancel.

    Args:
        pixels: The frame.
        subject: What to drag a box around, for the window's title.
        allow_points: Whether a click adds its (x, y) to the result.
    """
    instruction = f"Drag a box around {subject}" + ", or click on it" * allow_points
    window = Window(f"{instruction}. Enter: track. Backspace: undo. Escape: cancel.", pixels.shape)
    canvas, items, anchor = window.canvas, list[int](), [0, 0]

    def start_box(event: _MouseEvent) -> None:
        anchor[:] = event.x, event.y
        items.append(canvas.create_rectangle(event.x, event.y, event.x, event.y, outline="yellow", width=2))

    def resize_box(event: _MouseEvent) -> None:
        canvas.coords(items[-1], anchor[0], anchor[1], event.x, event.y)

    def delete_last_item(_: object) -> None:
        if items:
            canvas.delete(items.pop())

    def finish_box(event: _MouseEvent) -> None:
        resize_box(event)
        size = abs(event.x - anchor[0]), abs(event.y - anchor[1])
        if min(size) < MIN_DRAG_PIXELS:
            delete_last_item(event)
        if allow_points and max(size) < MIN_DRAG_PIXELS:
            (x, y), radius = anchor, POINT_RADIUS
            items.append(canvas.create_oval(x - radius, y - radius, x + radius, y + radius, fill="yellow"))

    def get_frame_coordinates(item: int) -> tuple[float, ...]:
        corners = np.divide(canvas.coords(item), window.scale).reshape(2, 2)
        if canvas.type(item) == "oval":
            return tuple(corners.mean(axis=0).round(1))
        top_left, bottom_right = corners.round(1)
        return *top_left, *(bottom_right - top_left)

    canvas.bind("<ButtonPress-1>", start_box)
    canvas.bind("<B1-Motion>", resize_box)
    canvas.bind("<ButtonRelease-1>", finish_box)
    window.root.bind("<BackSpace>", delete_last_item)
    window.root.bind("<Return>", lambda _: window.root.quit())
    window.show_image(pixels)
    window.root.focus_force()
    window.root.mainloop()
    boxes = [] if window.is_dismissed else [get_frame_coordinates(item) for item in items]
    window.close()
    return boxes
