"""The Trainer knows nothing about recommendation: here it teaches a small CNN to tell shapes apart.

The images are drawn on the spot, so nothing is downloaded: `python examples/image_classifier.py`.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from serrate import Trainer
from serrate.metrics import Means
from serrate.training.hooks import BestWeights, Progress, Schedule, Summary

SIZE = 16


def draw_shapes(count):
    """Noisy images of a disc, a ring or a cross, anywhere in the frame, and which each is."""
    centres = 4 + torch.rand(2, count, 1, 1) * (SIZE - 8)
    down = (torch.arange(SIZE).view(-1, 1) - centres[0]).abs()
    across = (torch.arange(SIZE) - centres[1]).abs()
    disc = down.hypot(across) < 4
    ring = disc & (down.hypot(across) > 2.5)
    cross = disc & (down.minimum(across) < 1)
    labels = torch.randint(3, (count,))
    images = torch.stack([disc, ring, cross])[labels, torch.arange(count)].unsqueeze(1)
    return TensorDataset(images + 0.2 * torch.randn(images.shape), labels)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 8, 3),
            nn.ReLU(),
            nn.Conv2d(8, 16, 3, stride=2),
            nn.ReLU(),
            nn.AdaptiveMaxPool2d(1),
            nn.Flatten(),
            nn.Linear(16, 3),
        )

    def forward(self, batch):
        """The Trainer wants the batch's mean loss, and whatever the metrics need."""
        images, labels = batch
        logits = self.layers(images)
        return nn.functional.cross_entropy(logits, labels), logits.argmax(1) == labels


def main():
    torch.manual_seed(0)
    train = DataLoader(draw_shapes(2000), batch_size=50, shuffle=True)
    valid = DataLoader(draw_shapes(500), batch_size=250)
    model = Classifier()
    trainer = Trainer(
        model,
        torch.optim.AdamW(model.parameters(), lr=0.02),
        hooks=[Summary(), Schedule("cosine", warmup=0.1), BestWeights("accuracy"), Progress()],
        metrics=Means(accuracy=lambda right: right),
    )
    trainer.fit(train, valid, epochs=3)
    return trainer.evaluate(valid)


if __name__ == "__main__":
    print(main())
