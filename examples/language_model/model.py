"""A small GPT in Flax NNX, for packed rows: a token attends only to earlier ones of its own segment."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from tokenizer import VOCABULARY

HEAD_WIDTH = 16
WARM_UP_STEPS = 20


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.attention_norm = nnx.RMSNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(width // HEAD_WIDTH, width, decode=False, rngs=rngs)
        self.mlp_norm = nnx.RMSNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x, mask):
        x = x + self.attention(self.attention_norm(x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class GPT(nnx.Module):
    def __init__(self, width, layers, context, rngs):
        self.tokens = nnx.Embed(VOCABULARY, width, rngs=rngs)
        self.positions = nnx.Embed(context, width, rngs=rngs)
        self.blocks = nnx.List([Block(width, rngs) for _ in range(layers)])
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, VOCABULARY, rngs=rngs)

    def __call__(self, tokens, positions, segments):
        same_segment = nnx.make_attention_mask(segments, segments, jnp.equal)
        mask = nnx.combine_masks(nnx.make_causal_mask(tokens), same_segment)
        x = self.tokens(tokens) + self.positions(positions)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(self.norm(x))


def optimizer(lr):
    return optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(0, lr, WARM_UP_STEPS), b2=0.95)
    )


def init(key, width, layers, context, lr):
    model = GPT(width, layers, context, nnx.Rngs(key))
    return {"model": model, "optimizer": optimizer(lr).init(model)}


def score(state, batch):
    """Each row's mean loss, and the number of tokens that it predicts, by which evaluation weights it."""
    tokens, segments = batch["tokens"], batch["segment_ids"]
    logits = state["model"](tokens, batch["positions"], segments)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
    # Padding has segment 0, and a segment's last token has nothing to predict.
    predicts = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
    counts = predicts.sum(axis=1)
    return {"loss": jnp.where(predicts, losses, 0).sum(axis=1) / jnp.maximum(counts, 1), "tokens": counts}


def step(state, batch, key, lr):
    def mean_loss(model):
        rows = score({"model": model}, batch)
        return jnp.average(rows["loss"], weights=rows["tokens"])

    loss, gradients = jax.value_and_grad(mean_loss)(state["model"])
    updates, moments = optimizer(lr).update(gradients, state["optimizer"], state["model"])
    return {"model": optax.apply_updates(state["model"], updates), "optimizer": moments}, {"loss": loss}
