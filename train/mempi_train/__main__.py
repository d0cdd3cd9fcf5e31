"""For `torchrun -m mempi_train` and `accelerate launch -m mempi_train`."""

from mempi_train.commands.cli import main

if __name__ == "__main__":
    main()
