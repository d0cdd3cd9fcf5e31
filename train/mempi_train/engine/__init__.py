"""Gradients and optimiser steps, for both stages, on one rank or many."""
