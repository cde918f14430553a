"""Solves u'' = -pi^2 sin(pi x) with u(0) = u(1) = 0, by a net whose loss holds its own second derivative."""

import numpy as np
import paddle
from paddle import nn, static

rng = np.random.RandomState(0)


def dense(x, size, scale):
    """Weights come from NumPy, since each framework has its own random numbers."""
    weight, bias = (
        static.create_parameter(
            shape, "float64", default_initializer=nn.initializer.Assign(rng.normal(0, scale, shape))
        )
        for shape in ([x.shape[1], size], [size])
    )
    return paddle.matmul(x, weight) + bias


paddle.enable_static()
points = np.linspace(0, 1, 32)[:, None]
x = static.data("x", points.shape, "float64")
x.stop_gradient = False
force = static.data("force", points.shape, "float64")
# The first two factors meet the boundary conditions.
u = x * (1 - x) * dense(paddle.tanh(dense(x, 16, 1.0)), 1, 0.1)
(slope,) = static.gradients(u, x)
(curvature,) = static.gradients(slope, x)
loss = paddle.mean(paddle.square(curvature - force))
paddle.optimizer.Adam(0.02).minimize(loss)

exe = static.Executor(paddle.CPUPlace())
exe.run(static.default_startup_program())
exact = np.sin(np.pi * points)
for step in range(401):
    residual, solution = exe.run(feed={"x": points, "force": -(np.pi**2) * exact}, fetch_list=[loss, u])
    if step % 100 == 0:
        print(f"step {step}: residual {residual:.6f}, largest error {np.abs(solution - exact).max():.6f}")
