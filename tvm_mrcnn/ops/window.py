"""The geometry of a sliding window."""

from dataclasses import dataclass

from tvm import tirx

from tvm_mrcnn.ops.compute import Expr, i64


@dataclass(frozen=True)
class Window:
    """Every pair is (vertical, horizontal)."""

    kernel: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)

    @classmethod
    def square(cls, kernel: int, stride: int = 1) -> "Window":
        """A window that keeps the size of the map, but for its stride."""
        return cls((kernel, kernel), (stride, stride), (kernel // 2, kernel // 2))

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]

    def output_size(self, height: Expr, width: Expr) -> tuple[Expr, Expr]:
        def along(axis: int, side: Expr) -> Expr:
            reach = self.dilation[axis] * (self.kernel[axis] - 1) + 1
            return (side + (2 * self.padding[axis] - reach + self.stride[axis])) // self.stride[axis]

        return along(0, height), along(1, width)

    def tap(self, axis: int, output: Expr, index: Expr) -> Expr:
        """The input coordinate that tap `index` of an output coordinate reads."""
        return output * self.stride[axis] - self.padding[axis] + index * self.dilation[axis]

    def source_row(self, output: tuple[Expr, Expr, Expr], ky: Expr, kx: Expr, extent: tuple[Expr, Expr]) -> Expr:
        """The row of the input map under a tap, or -1 in the padding."""
        (image, y, x), (height, width) = output, extent
        top, left = self.tap(0, y, ky), self.tap(1, x, kx)
        row = (image * height + top) * width + left
        if not any(self.padding):
            return row
        return tirx.Select(tirx.all(top >= 0, top < height, left >= 0, left < width), row, i64(-1))
