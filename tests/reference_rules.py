"""The rules that torch lacks, on whole float64 tensors, sharing no code with the library."""

import math

import torch


class Reference(torch.optim.Optimizer):
    def __init__(self, params, **hyperparameters):
        super().__init__(params, self.DEFAULTS | hyperparameters)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for w in group["params"]:
                if w.grad is not None:
                    s = self.state[w]
                    s["t"] = s.get("t", 0) + 1
                    self.update(w, w.grad, s, **{key: group[key] for key in self.DEFAULTS})


def blend(s, key, decay, x, start=0):
    s[key] = decay * s.get(key, start) + (1 - decay) * x
    return s[key]


class Lion(Reference):
    DEFAULTS = dict(lr=1e-4, betas=(0.9, 0.99), weight_decay=0)

    def update(self, w, g, s, lr, betas, weight_decay):
        direction = torch.sign(betas[0] * s.get("m", 0) + (1 - betas[0]) * g)
        w.mul_(1 - lr * weight_decay).sub_(lr * direction)
        blend(s, "m", betas[1], g)


class MaxProp(Reference):
    DEFAULTS = dict(lr=1e-3, beta2=0.99, momentum=0)

    def update(self, w, g, s, lr, beta2, momentum):
        s["u"] = g.abs().clamp(min=beta2 * s.get("u", 0) + 1e-8)
        w -= lr * blend(s, "m", momentum, g) / s["u"]


class TFAdam(Reference):
    DEFAULTS = dict(lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_multiplier=1)

    def update(self, w, g, s, lr, betas, eps, weight_multiplier):
        rate = lr * math.sqrt(1 - betas[1] ** s["t"]) / (1 - betas[0] ** s["t"])
        direction = blend(s, "m", betas[0], g) / (self.size(s, betas[1], g) + eps)
        w.mul_(weight_multiplier).sub_(rate * direction)

    def size(self, s, beta2, g):
        return blend(s, "v", beta2, g**2).sqrt()


class GlowAdamax(TFAdam):
    def size(self, s, beta2, g):
        s["u"] = g.abs().clamp(min=beta2 * s.get("u", 0))
        return s["u"]


GlowAdam2 = TFAdam  # for one replica


class TFRMSprop(Reference):
    DEFAULTS = dict(lr=1e-3, decay=0.9, momentum=0, eps=1e-10, centered=False)

    def update(self, w, g, s, lr, decay, momentum, eps, centered):
        v = blend(s, "v", decay, g**2, start=1)
        if centered:
            v = v - blend(s, "a", decay, g) ** 2
        s["b"] = momentum * s.get("b", 0) + lr * g / (v + eps).sqrt()
        w -= s["b"]


def reference(name):
    return getattr(torch.optim, name, None) or globals()[name]
