"""A convolutional model as a user would write it, in plain linen."""

import flax.linen as nn
import jax


class Net(nn.Module):
    num_classes: int = 10

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for features in (32, 64):
            x = nn.Conv(features, (3, 3))(x)
            x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
            x = nn.max_pool(nn.relu(x), (2, 2), (2, 2))
        return nn.Dense(self.num_classes)(nn.relu(nn.Dense(128)(x.reshape(len(x), -1))))
