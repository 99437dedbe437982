"""An AdamW that is right unless it is given a fault, and that can store its moments in few bits."""

import torch


def quantised(tensor):
    """Blocks of 16 elements as int8, each with a scale."""
    blocks = torch.nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % 16)).view(-1, 16)
    scale = blocks.abs().amax(1, keepdim=True).clamp_min(1e-30) / 127
    return (blocks / scale).round().to(torch.int8), scale


def dequantised(state, name, like):
    return (state[name] * state[f"{name}_scale"]).flatten()[: like.numel()].view(like.shape)


def read_int8(optimizer, param):
    state = optimizer.state[param]
    return {"step": state.get("step")} | {name: dequantised(state, name, param) for name in ("exp_avg", "exp_avg_sq")}


class AdamW(torch.optim.Optimizer):
    """Computes in float32 or better. With `rounds_first`, the update comes from the moments as they are stored."""

    def __init__(
        self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01, fault=None, moments=None,
        rounds_first=False,
    ):  # fmt: skip
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self.fault, self.moments, self.rounds_first = fault, moments, rounds_first
        self.first_groups, self.first_rates = list(self.param_groups), {}
        self._step_supports_amp_scaling = fault in ("counts-skipped-step", "never-unscales", "takes-grad-scaler")

    def step(self, closure=None):
        with torch.set_grad_enabled(self.fault != "closure-without-grad"):
            loss = None if closure is None else closure()
        groups = self.param_groups[: len(self.first_groups) if self.fault == "ignores-added-group" else None]
        with torch.no_grad():
            for group in groups:
                for param in group["params"]:
                    if param.grad is not None and not (self.fault == "skips-zero-gradient" and not param.grad.any()):
                        self.update(param, group, self.state[param])
        return loss

    def load(self, state, name, like):
        if name not in state:
            return torch.zeros_like(like)
        return dequantised(state, name, like) if self.moments == "int8" else state[name].to(like.dtype)

    def store(self, state, name, value):
        if self.moments == "int8":
            state[name], scale = quantised(value)
            state[f"{name}_scale"] = scale.roll(1) if self.fault == "scale-of-next-block" else scale
        elif self.fault == "truncates":
            state[name] = (value.contiguous().view(torch.int32) & -65536).view(torch.float32).bfloat16()
        else:
            state[name] = value.to(self.moments or value.dtype)
        return self.load(state, name, value) if self.rounds_first else value

    def count(self, state):
        before = int(state.get("count", 0))
        counts = {"count-in-a-byte": before % 255, "count-in-bfloat16": min(before, 255)}
        state["count"] = (counts | {"count-in-float16": min(before, 2047)}).get(self.fault, before) + 1
        if self.fault is None or not self.fault.startswith("count-in"):  # those have to show in the parameters alone
            state["step"] = state["count"]
        return state["count"]

    def gradient(self, param, state, dtype):
        fault, grad = self.fault, param.grad
        if fault == "keeps-first-grad":
            grad = state.setdefault("grad", grad)
        if fault == "flat-gradient":
            grad = (
                grad.as_strided(grad.shape, param.stride()) if grad.is_contiguous() != param.is_contiguous() else grad
            )
        grad = grad.to(dtype) / (1 if fault == "never-unscales" else getattr(self, "grad_scale", 1))
        return grad.clamp(-1e4, 1e4) if fault == "clips" else grad

    def update(self, param, group, state):
        fault, first = self.fault, self.param_groups[0]
        if getattr(self, "found_inf", 0):
            if fault == "counts-skipped-step":
                self.count(state)
            return
        if fault == "skips-scalars" and not param.dim():
            return
        dtype = torch.promote_types(param.dtype, torch.float32)
        dtype = group["params"][0].dtype if fault == "dtype-of-first" else dtype
        step, old, grad = self.count(state), param.to(dtype), self.gradient(param, state, dtype)
        beta1, beta2 = (first if fault == "first-betas" else group)["betas"]
        eps, decay = group["eps"], (first if fault == "first-decay" else group)["weight_decay"]
        lr = float(group["lr"])
        if fault == "caches-tensor-lr" and isinstance(group["lr"], torch.Tensor):
            lr = self.first_rates.setdefault(id(group), lr)
        if fault == "scales-lr-in-place" and isinstance(group["lr"], torch.Tensor):
            group["lr"] /= 1 - beta1**step
        before = self.load(state, "exp_avg", grad)
        if fault == "aliases-grad":
            before = state.pop("last", torch.zeros_like(grad)) * (1 - beta1) + state.pop("older", 0) * beta1
            state["last"], state["older"] = param.grad, before
        squared = (grad.half() ** 2).to(dtype) if fault == "squares-in-float16" else grad**2
        mean = self.store(state, "exp_avg", before.lerp(grad, 1 - beta1))
        square = self.store(state, "exp_avg_sq", self.load(state, "exp_avg_sq", grad).lerp(squared, 1 - beta2))
        step += fault == "one-step-ahead"
        mean, unbiased = mean / (1 - beta1**step), square / (1 - beta2**step)
        if fault == "eps-in-root":
            root = (unbiased + eps).sqrt()
        elif fault == "eps-before-correction":
            root = (square.sqrt() + eps) / (1 - beta2**step) ** 0.5
        elif fault == "eps-as-floor":
            root = unbiased.sqrt().clamp_min(eps)
        else:
            root = unbiased.sqrt() + eps * (fault != "no-eps")
        largest = {"no-decay": -1, "no-decay-past-a-chunk": 65_536, "no-decay-past-a-million": 1 << 20}
        decay *= param.numel() <= largest.get(fault, torch.inf)
        update = lr * mean / root
        update = update.half().to(dtype) if fault == "update-in-float16" else update
        new = (old - update) * (1 - lr * decay) if fault == "decay-last" else old * (1 - lr * decay) - update
        lost = {"loses-last-of-4096": 4096, "loses-last-of-two-chunks": 131_073, "loses-last-of-tile": 97}
        if param.numel() == lost.get(fault):
            new[(-1,) * param.dim()] = old[(-1,) * param.dim()]
        if fault == "loses-strided" and param.dim() and min(param.stride()) > 1:
            return
        param.copy_(new.float() if fault == "float32" else new)
        if fault == "scratch":
            param.grad.copy_(root)
        if fault == "drops-grad":
            param.grad = None
