"""Rules on whole float64 tensors, sharing no code with the library."""

import math

import torch


class Reference(torch.optim.Optimizer):
    def __init__(self, params, **hyperparameters):
        super().__init__(params, self.DEFAULTS | hyperparameters)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for w in group["params"]:
                if w.grad is not None and w.numel():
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


GlowAdam2 = SparseAdam = TFAdam  # for one replica, and for dense gradients


class TFRMSprop(Reference):
    DEFAULTS = dict(lr=1e-3, decay=0.9, momentum=0, eps=1e-10, centered=False)

    def update(self, w, g, s, lr, decay, momentum, eps, centered):
        v = blend(s, "v", decay, g**2, start=1)
        if centered:
            v = v - blend(s, "a", decay, g) ** 2
        s["b"] = momentum * s.get("b", 0) + lr * g / (v + eps).sqrt()
        w -= s["b"]


def moments(s, betas, g):
    """Adam's, without their bias."""
    m, v = blend(s, "m", betas[0], g), blend(s, "v", betas[1], g**2)
    return m / (1 - betas[0] ** s["t"]), v / (1 - betas[1] ** s["t"])


class NAdam(Reference):
    DEFAULTS = dict(lr=2e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, momentum_decay=4e-3)

    def update(self, w, g, s, lr, betas, eps, weight_decay, momentum_decay):
        g = g + weight_decay * w
        mus = [betas[0] * (1 - 0.96 ** (t * momentum_decay) / 2) for t in range(1, s["t"] + 2)]
        _, v = moments(s, betas, g)
        m = mus[-1] * s["m"] / (1 - math.prod(mus)) + (1 - mus[-2]) * g / (1 - math.prod(mus[:-1]))
        w -= lr * m / (v.sqrt() + eps)


def orthogonalized(x, floor=1e-7):
    """Newton-Schulz, as what it does to each singular value."""
    u, values, v = torch.linalg.svd(x / max(x.norm(), floor), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return u * values @ v


class Muon(Reference):
    DEFAULTS = dict(lr=1e-3, weight_decay=0.1, momentum=0.95, cautious=False)

    def update(self, w, g, s, lr, weight_decay, momentum, cautious):
        x = momentum * blend(s, "m", momentum, g) + (1 - momentum) * g
        u = self.direction(x.flatten(1)).reshape(w.shape)
        w -= lr * (u + weight_decay * w * (u * w >= 0 if cautious else 1))

    def direction(self, x):
        return math.sqrt(max(1, x.shape[0] / x.shape[1])) * orthogonalized(x)


class MuonAdamW(Muon):
    """It gives every matrix to Muon."""

    DEFAULTS = Muon.DEFAULTS | dict(weight_decay=0.01, betas=(0.9, 0.999), eps=1e-8)

    def update(self, w, g, s, lr, weight_decay, betas, eps, **muon):
        if w.ndim > 1:
            return super().update(w, g, s, lr, weight_decay, **muon)
        m, v = moments(s, betas, g)
        w -= lr * (m / (v.sqrt() + eps) + weight_decay * w)

    def direction(self, x):
        return 0.2 * math.sqrt(max(x.shape)) * orthogonalized(x, 1e-300)


def rms(x):
    return x.square().mean().sqrt()


class Adafactor(Reference):
    DEFAULTS = dict(lr=1e-2, eps=(2**-23, 1e-3), d=1, weight_decay=0)

    def update(self, w, g, s, lr, eps, d, weight_decay):
        decay = 1 - s["t"] ** -0.8
        if w.ndim > 1:
            rows = blend(s, "rows", decay, g.square().mean(-1, keepdim=True))
            columns = blend(s, "columns", decay, g.square().mean(-2, keepdim=True))
            v = rows @ columns / rows.mean(-2, keepdim=True).clamp(min=eps[0])
        else:
            v = blend(s, "v", decay, g**2)
        u = g / v.clamp(min=eps[0] ** 2).sqrt()
        rate = min(lr, s["t"] ** -0.5) * max(eps[1], rms(w)) / max(1, rms(u) / d)
        w.mul_(1 - lr * weight_decay).sub_(rate * u)


class LAMB(Reference):
    DEFAULTS = dict(lr=1e-3, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.01)

    def update(self, w, g, s, lr, betas, eps, weight_decay):
        m, v = moments(s, betas, g)
        u = m / (v.sqrt() + eps) + weight_decay * w
        w -= lr * (w.norm() / u.norm() if weight_decay and w.any() and u.any() else 1) * u


class ScheduleFreeAdamW(Reference):
    DEFAULTS = dict(lr=2.5e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, warmup_steps=0)

    def update(self, w, g, s, lr, betas, eps, weight_decay, warmup_steps):
        rate = lr * min(1, s["t"] / max(1, warmup_steps))
        s["largest"] = max(rate, s.get("largest", 0))
        s["sum"] = s.get("sum", 0) + s["largest"] ** 2
        share, z = s["largest"] ** 2 / s["sum"], s.get("z", w)
        x = (w - (1 - betas[0]) * z) / betas[0]  # so that it follows a write to the weight
        s["z"] = z - rate * (g / (moments(s, betas, g)[1].sqrt() + eps) + weight_decay * w)
        s["x"] = (1 - share) * x + share * s["z"]
        w.copy_(betas[0] * s["x"] + (1 - betas[0]) * s["z"])


class SOAP(Reference):
    """Its bases are unique only if no side of a matrix is longer than the other by 2 or more."""

    DEFAULTS = dict(lr=3e-3, betas=(0.95, 0.95), eps=1e-8, weight_decay=0.01)
    DEFAULTS |= dict(precondition_frequency=10)

    def update(self, w, g, s, lr, betas, eps, weight_decay, precondition_frequency):
        n, bases = s["t"] - 1, s.setdefault("bases", {})
        if n:
            m, v = blend(s, "m", betas[0], g), blend(s, "v", betas[1], rotated(g, bases) ** 2)
            u = rotated(rotated(m, bases) / (v.sqrt() + eps), {i: q.T for i, q in bases.items()})
            w -= lr * math.sqrt(1 - betas[1] ** n) / (1 - betas[0] ** n) * u
            w *= 1 - lr * weight_decay
        for i in range(w.ndim) if w.ndim > 1 else ():
            rows = g.movedim(i, 0).flatten(1)
            covariance = blend(s, i, betas[1], rows @ rows.T)
            if not n:
                bases[i] = torch.linalg.eigh(covariance).eigenvectors.flip(1)
            elif n % precondition_frequency == 0:
                order = (-bases[i].T @ covariance @ bases[i]).diag().argsort(stable=True)
                s["v"] = s["v"].index_select(i, order)
                bases[i] = torch.linalg.qr(covariance @ bases[i][:, order]).Q


def rotated(x, bases):
    for axis, basis in bases.items():
        x = (x.movedim(axis, -1) @ basis).movedim(-1, axis)
    return x


def reference(name):
    return globals().get(name) or getattr(torch.optim, name)
