"""What hooks on transformers' model see at each site, and edges made by hooks."""

import contextlib
import functools
import sys
from unittest import mock

import numpy as np

AXES = {
    **dict.fromkeys(["q", "rot_q", "z"], ("heads", "projection")),
    **dict.fromkeys(["k", "rot_k", "v"], ("kv_heads", "projection")),
    **dict.fromkeys(["attn_scores", "pattern"], ("heads", "kv_seq")),
    **dict.fromkeys(["mlp_pre", "mlp_post"], ("neurons",)),
    **dict.fromkeys(["attn_scale", "mlp_scale", "final_scale"], ()),
    "router": ("experts",),
    "result": ("heads", "embedding"),
    "logits": ("vocabulary",),
}


def as_numpy(value, site):
    first = ["block"] * ("block" in value.named_shape)
    return np.asarray(value.unwrap(*first, "seq", *AXES.get(site, ["embedding"])))


def child(module, *names):
    return next((getattr(module, x) for x in names if hasattr(module, x)), None)


def divisor(norm, x):
    """What one of transformers' norms divides its input by."""
    if type(norm).__name__ == "LayerNorm":
        x = x - x.mean(-1, keepdim=True)
    return (x.square().mean(-1) + child(norm, "eps", "variance_epsilon")).sqrt()


class Block:
    def __init__(self, module, config):
        self.module = module
        attention = child(module, "attn", "attention", "self_attn", "linear_attn")
        self.attention = getattr(attention, "attention", attention)  # As in GPT-Neo.
        self.is_delta_net = hasattr(module, "linear_attn")
        self.heads = getattr(attention, "num_v_heads", config.num_attention_heads)
        self.kv_heads = getattr(config, "num_key_value_heads", self.heads)
        self.output = child(self.attention, "c_proj", "dense", "o_proj", "out_proj")
        self.has_keys = not getattr(attention, "is_kv_shared_layer", self.is_delta_net)
        self.has_gate = type(attention).__name__.startswith("Qwen3_5")
        router = child(module, "router") or child(module.mlp, "router", "gate")
        self.router = getattr(router, "proj", router)
        self.is_beside_experts = hasattr(module, "router")
        self.first_norm = child(module, "ln_1", "input_layernorm")
        self.last_norm = child(module, "post_feedforward_layernorm")
        self.post_norm = self.last_norm and module.post_attention_layernorm
        if self.first_norm:
            self.second_norm = child(
                module, "ln_2", "pre_feedforward_layernorm", "post_attention_layernorm"
            )
        else:
            self.second_norm = module.mlp
        self.is_parallel = getattr(config, "use_parallel_residual", False)

    def projection(self, kind):
        names = "c_attn", "query_key_value", "qkv_proj", "in_proj_qkv", f"{kind}_proj"
        return child(self.attention, *names) or self.attention.k_proj

    def destination(self, kind):
        """The modules that read through a destination, each with a view by head."""
        if self.has_gate and not self.is_delta_net and kind == "q":
            return [(self.attention.q_proj, self.by_head)]
        readers = [(self.projection(kind), lambda y: self.part(y, kind))]
        if self.is_delta_net and kind == "v":
            others = (getattr(self.attention, f"in_proj_{x}") for x in "zab")
            readers += [(module, self.by_head) for module in others]
        return readers

    def router_logits(self, x):
        bias = getattr(self.router, "bias", None)
        return x.flatten(0, -2) @ self.router.weight.T + (0 if bias is None else bias)

    def by_head(self, output):
        return output[0].unflatten(-1, (self.heads, -1))

    def part(self, output, kind):
        """A view of a projection's output, along tokens, heads and their entries."""
        rows = output[0]
        position = "qkv".index(kind)
        if hasattr(self.attention, "c_attn"):
            return rows.unflatten(-1, (3, self.heads, -1))[:, position]
        if hasattr(self.attention, "query_key_value"):
            return rows.unflatten(-1, (self.heads, 3, -1))[:, :, position]
        if self.is_delta_net:
            net = self.attention
            part = rows.split([net.key_dim, net.key_dim, net.value_dim], -1)[position]
            return part.unflatten(
                -1, (self.heads if kind == "v" else net.num_k_heads, -1)
            )
        if self.has_gate and kind == "q":
            return self.by_head(output).chunk(2, -1)[0]
        if hasattr(self.attention, "qkv_proj"):
            sizes = [self.heads, self.kv_heads, self.kv_heads]
            return rows.unflatten(-1, (sum(sizes), -1)).split(sizes, 1)[position]
        return rows.unflatten(-1, (self.kv_heads if position else self.heads, -1))

    def output_matrix(self):
        weight = self.output.weight
        weight = weight if hasattr(self.attention, "c_proj") else weight.T
        return weight.detach().unflatten(0, (self.heads, -1))


class Hooked:
    def __init__(self, reference):
        self.reference = reference
        base = reference.base_model
        config = reference.config
        modules = child(base, "h", "layers")
        configs = [config] * len(modules)
        if getattr(config, "is_heterogeneous", False):
            configs = [config.per_layer_config[i] for i in range(len(modules))]
        self.blocks = list(map(Block, modules, configs))
        self.final_norm = child(base, "ln_f", "final_layer_norm", "norm")

    def run(self, ids, before=(), after=()):
        """The logits, with hooks that get a module's input or its output."""
        import torch

        def on_first(f, result):
            if not isinstance(result, tuple):
                return f(result)
            new = f(result[0])
            return None if new is None else (new, *result[1:])

        with torch.no_grad(), contextlib.ExitStack() as stack:
            for module, f in before:
                hook = module.register_forward_pre_hook(lambda _, x, f=f: f(x[0]))
                stack.enter_context(hook)
            for module, f in after:
                hook = module.register_forward_hook(lambda _, x, y, f=f: on_first(f, y))
                stack.enter_context(hook)
            return (
                self.reference(torch.tensor([ids]), use_cache=False).logits[0].numpy()
            )

    def sites(self, ids):
        """By name, each site's value, or a list of it in the blocks that have it."""
        import torch

        found = {}

        def keep(name, view=lambda x: x[0]):
            return lambda x: found.setdefault(name, []).append(view(x).numpy().copy())

        def keep_divisor(norm, name):
            return norm, keep(name, lambda x: divisor(norm, x[0]))

        before = [keep_divisor(self.final_norm, "final_scale")]
        after = [(self.reference.get_input_embeddings(), keep("embed"))]
        after.append((self.final_norm, keep("final_norm")))
        for own in self.blocks:
            mlp = own.module.mlp

            def split(x, n=own.heads):
                return x[0].unflatten(-1, (n, -1))

            before += [
                (own.module, keep("resid_pre")),
                (own.output, keep("z", split)),
                *[(own.second_norm, keep("resid_mid"))] * (not own.is_parallel),
            ]
            has_one_input = not own.is_beside_experts
            before += [(mlp, keep("mlp_norm"))] * has_one_input
            before.append((own.projection("q"), keep("attn_norm")))
            if own.first_norm:
                before.append(keep_divisor(own.first_norm, "attn_scale"))
                before += [keep_divisor(own.second_norm, "mlp_scale")] * has_one_input
            if own.router:
                before.append((own.router, keep("router", own.router_logits)))
            elif last := child(mlp, "c_proj", "dense_4h_to_h", "down_proj"):
                activation = child(mlp, "act", "act_fn", "activation_fn")
                before += [(activation, keep("mlp_pre")), (last, keep("mlp_post"))]
            after += [
                (own.module, keep("resid_post")),
                (own.post_norm or own.attention, keep("attn_out")),
                (own.last_norm or mlp, keep("mlp_out")),
            ]
            for x in "qkv" if own.has_keys else "q" * (not own.is_delta_net):
                view = keep(x, lambda y, own=own, x=x: own.part(y, x))
                if x == "v" and hasattr(own.attention, "v_norm"):
                    after.append((own.attention.v_norm, keep("v")))
                else:
                    after.append((own.projection(x), view))
        code = sys.modules[type(self.blocks[0].attention).__module__]
        # GPT-Neo has a method in the place of the others' function.
        owner = getattr(code, "GPTNeoSelfAttention", code)
        function = "eager_attention_forward" if owner is code else "_attn"
        attend = getattr(owner, function)
        softmax = torch.nn.functional.softmax

        def swapped(x):
            return x[0].transpose(0, 1)

        def attention(module, queries, keys, *args, **kwargs):
            if getattr(module, "use_rope", hasattr(code, "apply_rotary_pos_emb")):
                keep("rot_q", swapped)(queries)
                if not getattr(module, "is_kv_shared_layer", False):
                    keep("rot_k", swapped)(keys)
            with mock.patch.object(torch.nn.functional, "softmax", watched):
                return attend(module, queries, keys, *args, **kwargs)

        def watched(scores, *args, **kwargs):
            pattern = softmax(scores, *args, **kwargs)
            if scores.shape[-1] == len(ids):
                keep("attn_scores", swapped)(scores)
            keep("pattern", swapped)(pattern[..., : len(ids)])  # Without any sink.
            return pattern

        with mock.patch.object(owner, function, attention):
            found["logits"] = [self.run(ids, before, after)]
        found["result"] = [
            np.einsum("shp,hpe->she", z, own.output_matrix())
            for z, own in zip(found["z"], self.blocks, strict=True)
        ]
        outside = "embed", "final_scale", "final_norm", "logits"
        return {k: v[0] if k in outside else v for k, v in found.items()}

    def source(self, ids, name):
        sites = self.sites(ids)
        if name == "embed":
            return sites["resid_pre"][0]
        index, _, head = name[1:].partition(".h")
        if not head:
            return sites["mlp_out"][int(index)]
        results = sites["result"][int(index)]
        if self.blocks[int(index)].post_norm is None:
            return results[:, int(head)]
        bias = self.blocks[int(index)].output.bias
        total = results.sum(1) + (0 if bias is None else bias.detach().numpy())
        return results[:, int(head)] * sites["attn_out"][int(index)] / total

    def with_edge(self, ids, other_ids, source, destination):
        import torch

        change = torch.tensor(self.source(other_ids, source) - self.source(ids, source))
        if destination == "logits":
            return self.run(ids, [(self.final_norm, lambda x: x + change)])
        index, *rest = destination[1:].split(".")
        own = self.blocks[int(index)]
        if not rest:
            return self.run(ids, [(own.second_norm, lambda x: x + change)])
        head = int(rest[0][1:])
        kind = rest[1]
        readers = own.destination(kind)
        seen = {}
        shift = own.first_norm or own.projection(kind), lambda x: x + change
        keeping = [(x, functools.partial(seen.__setitem__, x)) for x, _ in readers]
        self.run(ids, [shift], keeping)

        def replace(module, view, y):
            view(y)[:, head] = view(seen[module])[:, head]

        replacing = [(x, functools.partial(replace, x, view)) for x, view in readers]
        return self.run(ids, after=replacing)
