"""What the tests share: XLA as a second opinion, and random modules."""
