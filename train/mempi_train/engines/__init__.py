"""The engines that spread gradients and optimiser steps over ranks: data parallelism and DeepSpeed's ZeRO."""
