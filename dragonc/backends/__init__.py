"""Back ends turn a plan into source code. They decide nothing about the mathematics."""
