"""BlackJAX: a `Kernel` joins an algorithm to its window adaptation."""
