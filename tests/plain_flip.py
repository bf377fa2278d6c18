"""A FLIP visit as plain loops in float64, for softmax regression, without exploration or noise."""

import numpy as np
from plain import softmax

KAPPA = 2 - 1e-7


class Adam:
    def __init__(self, lr):
        self.lr, self.steps, self.first, self.second = lr, 0, 0, 0

    def change(self, gradient):
        self.steps += 1
        self.first = 0.5 * self.first + 0.5 * gradient
        self.second = 0.9 * self.second + 0.1 * gradient**2
        scale = np.sqrt(self.second / (1 - 0.9**self.steps)) + 1e-8
        return -self.lr * self.first / (1 - 0.5**self.steps) / scale


def stamp(trigger, images):
    """A trigger is `[mask, pattern]`, and an image a row with one channel."""
    return (1 - trigger[0]) * images + trigger[0] * trigger[1]


def probabilities(weights, images):
    """The last row of the weights is the bias."""
    return softmax(images @ weights[:-1] + weights[-1])


def invert(weights, goals, steps, cost, bar, coupled):
    """For each (images, target, start), the smallest trigger that worked, or None."""
    free = [np.arctanh((start - 0.5) * KAPPA) for _, _, start in goals]
    adams, costs = [Adam(0.1) for _ in goals], [cost for _ in goals]
    best, streaks = [None for _ in goals], [0 for _ in goals]
    for _ in range(steps):
        moved, improved = [], False
        for i, (images, target, _) in enumerate(goals):
            mask, pattern = trigger = np.tanh(free[i]) / KAPPA + 0.5
            q = probabilities(weights, stamp(trigger, images))
            by_pixel = (q - np.eye(q.shape[1])[target]) @ weights[:-1].T
            by_pixel /= 1 if len(goals) == 2 else len(images)
            slope = [(by_pixel * (pattern - images)).sum(0) + costs[i], by_pixel.sum(0) * mask]
            moved.append(free[i] + adams[i].change(slope * (1 - np.tanh(free[i]) ** 2) / KAPPA))
            works = np.mean(q.argmax(1) == target) >= bar
            if works and (best[i] is None or mask.sum() < best[i][0].sum()):
                best[i], improved = trigger, True
            streaks[i] = max(streaks[i], 0) + 1 if works else min(streaks[i], 0) - 1
            if abs(streaks[i]) == 10:
                costs[i], streaks[i] = costs[i] * (1.5 if works else 1.5**-1.5), 0
        free = free if coupled and improved else moved
    return best


class Client:
    """`flip` has the constants. A batch's stamps are (candidates, trigger, count), or None."""

    def __init__(self, flip, images, labels, classes):
        self.flip, self.images, self.labels, self.classes = flip, images, labels, classes
        self.released, self.visited, self.cache = flip.variant == "released", False, {}
        self.sizes = np.zeros((classes, classes))
        self.priorities = np.full((classes, classes), -np.inf)
        self.cases = set()

    def visit(self, weights, batches):
        """Each batch is (images, labels, two fresh triggers, which images get a stamp)."""
        self.weights, adam = weights, Adam(self.flip.lr)
        self.previous, self.period = 0 if self.released else None, None
        for j, (x, y, fresh, chosen) in enumerate(batches):
            enough = [c for c in range(self.classes) if np.sum(y == c) > self.flip.enough]
            if j < self.classes and not self.visited:
                self.priorities[np.arange(self.classes) != j, j] = 0
                stamps = self.warm_up(j, y, fresh[0]) if enough else None
            else:
                if j < self.classes or (j - self.classes) % 2 == 0:
                    self.open_period(enough)
                stamps = self.harden_pair(x, y, fresh, enough)
            if j == self.classes - 1 and not self.visited:
                self.priorities /= self.priorities.max()
            x = x.copy()
            for members, trigger, count in stamps or []:
                assert np.sum(chosen & members) == (0 if trigger is None else count)
                if trigger is not None:
                    x[chosen & members] = stamp(trigger, x[chosen & members])
                chosen = chosen & ~members
            assert not chosen.any()
            if stamps is not None or not self.released:
                error = probabilities(self.weights, x) - np.eye(self.classes)[y]
                gradient = np.c_[x, np.ones(len(x))].T @ error / len(x)
                self.weights = self.weights + adam.change(gradient)
            yield x
        self.close_period()
        self.visited = True

    def search(self, goals, steps, cost):
        return invert(self.weights, goals, steps, cost, self.flip.min_success, self.released)

    def warm_up(self, target, y, start):
        few = self.flip.enough
        sources = [c for c in range(self.classes) if c != target and np.sum(self.labels == c) > few]
        images = np.concatenate([self.images[self.labels == c][:few] for c in sources])
        towards_zero = [trigger for (_, t), trigger in self.cache.items() if t == 0]
        start = towards_zero[0] if self.released and towards_zero else start
        (found,) = self.search([(images, target, start)], self.flip.warm_steps, 1e-3)
        for source, own in zip(sources, np.split(images, len(sources)), strict=True):
            if found is not None:
                before, after = (
                    -np.log(probabilities(self.weights, stamp(trigger, own))[:, target])
                    for trigger in (start, found)
                )
                size, score = found[0].sum(), np.mean(1 - after / before)
                self.sizes[source, target], self.cache[source, target] = size, found
                self.priorities[source, target] = size if self.released else score
        return [(y != target, found, int(self.flip.stamped * np.sum(y != target)))]

    def open_period(self, enough):
        self.close_period()
        pairs = [(s, t) for s in enough for t in range(self.classes) if s not in (t, self.previous)]
        if pairs:
            pair = max(pairs, key=lambda pair: (self.priorities[pair], pair))
            self.period, self.previous = {"pair": pair, "found": {}, "sizes": {}}, pair[0]

    def harden_pair(self, x, y, fresh, enough):
        if not self.period or self.period["pair"][0] not in enough:
            self.cases.add("idle")
            return None
        (s, t), latest = self.period["pair"], self.period["found"]
        ways = [(s, t), (t, s)][: 1 + (t in enough)]
        starts = [
            latest.get(w, self.cache.get(w, new)) for w, new in zip(ways, fresh, strict=False)
        ]
        short = all(way in latest for way in ways) and (len(ways) == 2 or not self.released)
        goals = [(x[y == a], b, start) for (a, b), start in zip(ways, starts, strict=True)]
        found = self.search(
            goals, *((self.flip.short_steps, 1e-2) if short else (self.flip.steps, 1e-3))
        )
        self.period["found"] = {w: f for w, f in zip(ways, found, strict=True) if f is not None}
        self.cases |= {f"{len(ways)} ways", "short" if short else "long"}
        if any(f[0].sum() > self.flip.max_size * x.shape[1] for f in self.period["found"].values()):
            self.cases.add("too large")
            return None
        self.cache |= self.period["found"]
        for way, start in zip(ways, starts, strict=True):
            size = self.period["found"].get(way, start)[0].sum()
            unit = 3 if self.released and len(ways) == 2 else 1
            self.period["sizes"].setdefault(way, []).append(unit * size)
        count = int(self.flip.stamped * min(np.sum(y == a) for a, _ in ways))
        return [(y == a, trigger, count) for (a, _), trigger in zip(ways, found, strict=True)]

    def close_period(self):
        sizes, self.period = self.period["sizes"] if self.period else {}, None
        for way, values in sizes.items():
            old, new = self.sizes[way], np.mean(values)
            self.priorities[way] = (self.priorities[way] + (new - old) / old) / 2 if old else 0
            self.sizes[way] = new
            if self.released and len(sizes) == 1:
                self.sizes[way[::-1]] = self.priorities[way[::-1]] = 0
