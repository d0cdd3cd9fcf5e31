"""Language models behind one interface: endpoints, and models in this process."""
