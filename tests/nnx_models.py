from flax import nnx


class Net(nnx.Module):
    def __init__(self, num_classes: int, rate: float = 0.25, *, rngs):
        self.conv = nnx.Conv(1, 4, (3, 3), 2, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)
        self.dense = nnx.List(
            [nnx.Linear(196, 16, rngs=rngs), nnx.Linear(16, num_classes, rngs=rngs)]
        )

    def __call__(self, x):
        x = nnx.avg_pool(nnx.relu(self.norm(self.conv(x))), (2, 2), (2, 2))
        return self.dense[1](self.dropout(nnx.relu(self.dense[0](x.reshape(len(x), -1)))))
