EPOCHS = 1
RATE = 0.01


def total_steps(epochs):
    return 100 * epochs
