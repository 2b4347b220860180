"""The torch.func transforms that every differentiable op goes through."""

import torch
from torch import func


def total(f):
    return lambda *xs: (f(*xs) ** 2).sum()


def every_argument(xs):
    return tuple(range(len(xs)))


TRANSFORMS = {
    "grad": lambda f, xs: func.grad(total(f), every_argument(xs))(*xs),
    "jvp": lambda f, xs: func.jvp(f, xs, tuple(x.cos() for x in xs)),
    "jacrev": lambda f, xs: func.jacrev(f, every_argument(xs))(*xs),
    "jacfwd": lambda f, xs: func.jacfwd(f, every_argument(xs))(*xs),
    "hessian": lambda f, xs: func.hessian(total(f), every_argument(xs))(*xs),
    "jacfwd_twice": lambda f, xs: func.jacfwd(func.jacfwd(total(f), len(xs) - 1), every_argument(xs))(*xs),
    "grad_of_grad": lambda f, xs: func.grad(total(func.grad(total(f))), every_argument(xs))(*xs),
    "vmap": lambda f, xs: func.vmap(f, (None,) * (len(xs) - 1) + (-1,))(
        *xs[:-1], torch.stack([xs[-1], -xs[-1]], -1)
    ),
    "functionalize": lambda f, xs: func.functionalize(f)(*xs),
}
