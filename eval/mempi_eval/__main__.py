"""For `torchrun -m mempi_eval` and `accelerate launch -m mempi_eval`."""

from mempi_eval.cli import main

if __name__ == "__main__":
    main()
