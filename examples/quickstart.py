"""Build a causal mask, apply it, combine masks and catch a leak. Needs NumPy alone."""

import numpy as np

import attnmask as am

np.set_printoptions(precision=2, suppress=True)
rng = np.random.default_rng(0)

print("A causal mask; True means 'may attend':", am.build_causal_mask(4), sep="\n")

scores = rng.normal(size=(4, 4))
print("\nScores with the future hidden:", am.apply_causal_mask(scores), sep="\n")
print("\nTheir attention weights:", am.masked_softmax(scores, am.causal()), sep="\n")

packed = am.causal() & am.same_document(lengths=[3, 2])
print(f"\n{packed}", packed.show(5), sep="\n")

x = rng.normal(size=(2, 8, 16))
for mask in (am.causal(), am.bidirectional()):

    def layer(x, mask=mask):
        return am.attention(x[:, None], x[:, None], x[:, None], mask)[:, 0]

    print(f"\nIs attention with {mask} causal?", am.check_causal(layer, x), sep="\n")
