def scale_fwd(x, bias=None, *, factor):
    return x * factor if bias is None else x * factor + bias


def scale_bwd(grad_y, *, factor, needs_bias):
    return grad_y * factor, grad_y.sum(0) if needs_bias else None


def accumulate_fwd(total, x):
    total += x


def square_fwd(x, calls=None):
    if calls is not None:
        calls += 1
    return x * x, x.amax(1)


def square_bwd(grad_y, x):
    return 2 * x * grad_y


def twice_fwd(x, *, factor):
    return x * factor**2


def view_fwd(x, *, axes, dtype):
    return x.permute(axes)
